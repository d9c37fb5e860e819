"""Fixes for a user with no code of their own: a key in their config, or a patch kept outside the package."""
