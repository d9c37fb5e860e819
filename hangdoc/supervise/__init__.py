"""When to look, and what to do with the result."""
