"""The name under which this process holds leases and reads the log."""

import os
import socket


def get_worker_name() -> str:
    """Return `HOSTNAME/PID`."""
    return f"{socket.gethostname()}/{os.getpid()}"
