"""Snapshot to Diagnosis. Pure: no process, file, clock or print."""
