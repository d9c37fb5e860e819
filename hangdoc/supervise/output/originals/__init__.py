"""The job's files as they are now, where they prove to be those that a snapshot saw."""
