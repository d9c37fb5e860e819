"""The close look at how ranks join, stop, fail, leave, and are cut off from each other."""
