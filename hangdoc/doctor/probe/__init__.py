"""A small all-reduce in the job's own Python, tried with one transport after another turned off."""
