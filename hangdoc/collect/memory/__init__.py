"""Reads Python objects in another process through /proc/PID/mem, without pausing it."""
