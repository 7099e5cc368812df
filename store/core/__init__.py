"""The Redis connection, keys, scripts and lease fencing."""
