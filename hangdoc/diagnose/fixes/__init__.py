"""Edits and settings that several signatures offer."""
