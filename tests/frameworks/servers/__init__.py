"""Real web frameworks, HTTP clients and ZeroMQ, as companions."""
