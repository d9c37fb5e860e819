"""Watching a job until it ends or hangs. `watch` and `run` share it."""
