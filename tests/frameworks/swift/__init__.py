"""ms-swift, whose DeepSpeed config is a preset inside the package."""
