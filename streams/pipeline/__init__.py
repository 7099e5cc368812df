"""The ingest and apply loops."""
