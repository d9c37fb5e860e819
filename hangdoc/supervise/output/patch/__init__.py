"""The first fix as a diff of the user's own files."""
