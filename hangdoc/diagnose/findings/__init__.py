"""What the signatures' findings have in common: where they point, and their chains of waits."""
