"""One module for each group of stored keys."""
