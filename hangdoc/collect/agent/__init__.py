"""hangdoc's side of the agents: their sockets, and what can be read through them."""
