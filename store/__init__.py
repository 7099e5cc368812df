"""Redis as the system of record."""
