"""Jobs whose healthy ranks differ: pipeline, tensor and expert parallelism. docs/parallelism.md gives the rules."""
