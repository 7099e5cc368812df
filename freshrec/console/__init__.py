"""Terminal output, logging configuration and signal handling."""
