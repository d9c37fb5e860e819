"""The scenarios on real CUDA and NCCL. Not part of CI, which checks what was recorded from them."""
