"""LLaMA-Factory, whose users have a YAML file and no code of their own."""
