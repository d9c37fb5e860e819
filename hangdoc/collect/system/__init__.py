"""What the kernel shows of a process, mostly in /proc, and what its agent shows where the kernel refuses."""
