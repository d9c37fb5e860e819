"""Plants faults at random in generated training jobs, and scores hangdoc's findings against what was planted."""
