"""hangdoc's side of the agents: how `run` brings them in and is greeted, and what their recorders hold."""
