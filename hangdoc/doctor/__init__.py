"""`hangdoc doctor`: whether jobs on this machine can be read, and what here is known to hang them."""
