"""Finds the ranks of a job among the processes of this machine, and says why where it may not read them."""
