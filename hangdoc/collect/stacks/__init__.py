"""A process's stacks, through py-spy or its agent, and what to do where neither may read it."""
