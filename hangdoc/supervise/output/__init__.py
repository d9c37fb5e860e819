"""Where results go: the terminal, report files and the patch."""
