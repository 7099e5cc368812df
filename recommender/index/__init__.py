"""The incremental user-item state. Start with `Index`, in `index.py`."""
