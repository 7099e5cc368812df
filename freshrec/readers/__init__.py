"""Converts files to batches of the JSON records that Kafka carries, so that one parser validates both.

`source` detects a file's format, `formats` decodes it to tables of text cells, `interpretation` converts the
cells to records, and `batches` drives these steps. `loader` applies the batches to an in-memory index.
"""
