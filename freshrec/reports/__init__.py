"""Runs evaluations, and renders the results of `evaluate` and `tune` as terminal tables or HTML."""
