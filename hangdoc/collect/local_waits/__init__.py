"""What a rank waits for on its host: system calls, lock files, the locks of threads, and children."""
