"""The fault suite: three workers under load, while workers and servers are killed, paused and restarted."""
