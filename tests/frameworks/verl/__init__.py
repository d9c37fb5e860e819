"""verl's own worker groups and dispatch, on the CPU. Its trainers need GPUs."""
