"""The job's source, config files and values, masked as they are read."""
