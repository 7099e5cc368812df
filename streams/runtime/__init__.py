"""Faust agents and process wiring."""
