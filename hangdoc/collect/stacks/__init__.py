"""A process's stacks, through py-spy or from its memory."""
