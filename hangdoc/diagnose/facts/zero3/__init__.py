"""Reasoning over ZeRO-3's state that both the verdict and the signatures need. docs/zero3.md explains it."""
