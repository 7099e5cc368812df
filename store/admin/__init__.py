"""Operator procedures on a whole store."""
