"""The types that all other parts share."""
