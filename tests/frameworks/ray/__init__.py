"""Ray Train, and Ray actors in the shape of verl."""
