"""Samples and close looks at a job's ranks, put together as a snapshot."""
