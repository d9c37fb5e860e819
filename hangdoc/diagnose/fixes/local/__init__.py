"""Fixes by how a path ends. A socket wants a timeout whether the rank reads it or its worker does."""
