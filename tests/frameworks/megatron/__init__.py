"""Megatron-Core: its groups and its pipeline schedule, on the CPU."""
