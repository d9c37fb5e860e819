"""Writes the lines that make every rank run the modules of every branch, on dummy inputs where it has none.

Autograd runs backward in the reverse of forward's order. So a dummy that is made at the real call's place keeps the
ranks in step in both passes, wherever its output joins the loss. Where that is not sure, nothing is written.
"""
