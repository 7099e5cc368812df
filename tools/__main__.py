"""The command behind `make kafka` and `make redis`."""

import argparse
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from tools.kafka import create_kafka_server
from tools.processes import Server
from tools.redis import create_redis_server

# Each server's factory and default port, by name.
_SERVERS: dict[str, tuple[Callable[[Path, int], Server], int]] = {
    "kafka": (create_kafka_server, 9092),
    "redis": (create_redis_server, 6379),
}


def main() -> None:
    """Run the selected server until SIGINT or SIGTERM."""
    parser = argparse.ArgumentParser(
        prog="python -m tools", description="Run a server on loopback until Ctrl-C."
    )
    parser.add_argument("server", choices=_SERVERS)
    parser.add_argument("--port", type=int)
    parser.add_argument("--home", type=Path, help="directory for its data and log (default: .cache/SERVER)")
    arguments = parser.parse_args()
    server_name = arguments.server
    create_server, default_port = _SERVERS[server_name]
    directory = (arguments.home or Path(".cache") / server_name).resolve()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with create_server(directory, arguments.port or default_port) as address:
            print(
                f"{server_name} is at {address}, with its data in {directory}. Ctrl-C stops it.", flush=True
            )
            signal.pause()
    except KeyboardInterrupt:
        pass
    except RuntimeError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
