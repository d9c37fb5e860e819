"""What the kernel shows of a process, mostly in /proc."""
