"""Wire types: messages, record batches and timestamps."""
