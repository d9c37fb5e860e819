"""Hugging Face datasets, whose map() polls a pool of workers."""
