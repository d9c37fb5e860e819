"""What a job shows when none of its stacks can be read."""
