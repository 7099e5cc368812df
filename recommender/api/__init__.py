"""The entry points of the engine."""
