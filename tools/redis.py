"""A Redis server with an append-only file."""

from pathlib import Path

from store.embedded.installer import find_redis_server
from tools.processes import LOOPBACK, Server, find_free_port


def create_redis_server(directory: Path, port: int | None = None, *extra_options: str) -> Server:
    """Return an unstarted server with its data and log in `directory`. Its address is a redis:// URL.

    `port` defaults to a free one. `extra_options` are appended to the command line.
    """
    port = port or find_free_port()
    directory.mkdir(parents=True, exist_ok=True)
    options = ["--bind", LOOPBACK, "--port", str(port), "--appendonly", "yes", "--save", "", *extra_options]
    command = [find_redis_server(), *options]
    return Server(command, port, directory / "redis.log", f"redis://{LOOPBACK}:{port}")
