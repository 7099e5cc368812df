"""On-demand reads."""
