"""`freshrec health`: a liveness check for containers that run a worker."""

import socket

from freshrec.cli.options import with_settings
from freshrec.settings.app import AppSettings
from store.errors import StoreError


@with_settings("redis", "prefix")
def health(settings: AppSettings) -> None:
    """Check that a worker on this host is alive.

    Exits with 0 if one has reported to Redis in the last 30 seconds. Meant for containers' health checks.
    """
    from freshrec.cli.store_access import run_with_store
    from store.event_log.reader import read_reader_positions

    reader_positions = run_with_store(settings, None, read_reader_positions)
    worker_hosts = {worker_name.rpartition("/")[0] for worker_name in reader_positions}
    if socket.gethostname() not in worker_hosts:
        raise StoreError("No worker on this host is following the store. Start one, or read its log.")
