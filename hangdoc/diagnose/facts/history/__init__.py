"""Aligns what the ranks' recorders kept, to find where they first parted."""
