"""A stand-in for DeepSpeed, for the demo. It computes nothing, and has no backward pass.

It keeps the state that ZeRO-3 keeps, under the same names, and its ranks really block when their gathers differ.
"""

from deepspeed.runtime.engine import DeepSpeedEngine as initialize
from deepspeed.runtime.module import Layer, Module, Tensor

__all__ = ["Layer", "Module", "Tensor", "initialize"]
