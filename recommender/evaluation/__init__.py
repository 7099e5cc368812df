"""Offline accuracy evaluation, which replays a shop's history through the production engine."""
