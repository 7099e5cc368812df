"""This worker's in-memory copy of the state."""
