"""What the evidence says: of each rank, its calls, its path through a model, and its waits on the host."""
