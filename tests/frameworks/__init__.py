"""Real frameworks that pin conflicting versions. CI checks only their recorded snapshots."""
