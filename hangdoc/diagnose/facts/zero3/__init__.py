"""Reasoning over ZeRO-3's state that both the verdict and the signatures need.

A rank that skipped a module may rest ahead of the others or behind them, and the `forward` with the branch has often
returned. So paths are read from DeepSpeed's state: the recorded order and each rank's place in it, each module's count
of forwards that backward has not taken back, and the gradient bucket. An invalidated order alone proves nothing, since
healthy ranks change their path together.
"""
