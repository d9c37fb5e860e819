"""Pure Python in place of the compiled dependencies, as far as the collector uses them. Only in the one file."""
