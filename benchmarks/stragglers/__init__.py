"""Generated jobs that move, with and without a rank that is last in every step."""
