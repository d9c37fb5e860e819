"""Writes the lines that make a rank run a skipped module on a dummy input, in the names of the user's own function.

It gives nothing where it cannot be sure that they would run the same modules, in the same order, as the real branch.
"""
