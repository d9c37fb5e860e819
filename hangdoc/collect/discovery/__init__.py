"""Finds the ranks of a job among the processes of this machine."""
