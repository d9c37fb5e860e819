"""The host's GPUs: which a rank uses, how busy they are, and their faults."""
