"""A synthetic shop, and a live terminal view of its recommendation lists."""
