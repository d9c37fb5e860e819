"""Everything that touches a live system. It reads, never writes, and redacts as it reads."""
