"""What the checks of LLaMA-Factory and swift share: a tiny model, and the way from a hang to a finished job."""
