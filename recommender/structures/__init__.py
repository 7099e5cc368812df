"""Generic containers that kernels can use."""
