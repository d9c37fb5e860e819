"""The ways to a job's other hosts: their names, the commands that reach them, and the stream of messages."""
