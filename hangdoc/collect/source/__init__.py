"""The job's source and config files, masked as they are read."""
