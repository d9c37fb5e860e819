"""Megatron-Core's schedule makes its buffers on the current GPU. This has it make them on the CPU."""

import torch

_zeros = torch.zeros
torch.zeros = lambda *sizes, device=None, **options: _zeros(*sizes, **options)
torch.cuda.current_device = lambda: "cpu"
