"""Reasoning over the source in a snapshot. It is parsed and inspected, never run."""
