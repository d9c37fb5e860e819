"""PyTorch's process groups, Flight Recorder, modules and tensors."""
