"""A job on several hosts: a collector on each, and one place where their evidence is judged together."""
