"""A job on several hosts: many ranks through a few, hosts that gave nothing, and the pattern of the suspects."""
