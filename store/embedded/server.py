"""Run a private Redis on a Unix socket, as a child process that exits when its parent does."""

import fcntl
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import quote

from store.embedded.installer import find_redis_server
from store.errors import StoreError

# The shell stops Redis when its standard input closes, which happens on any exit, including SIGKILL.
# Its arguments are the socket directory, which it deletes, and the Redis command.
_WRAPPER_SCRIPT = 'sockets=$1; shift; "$@" & read -r _; kill $!; wait; rm -rf "$sockets"'

_SOCKET_NAME = "redis.sock"
_LOCK_NAME = "lock"
_PONG = b"+PONG"

# All in seconds.
_LOCK_TIMEOUT = 3.0  # The Redis of a killed run keeps the lock until it has shut down.
_LOCK_POLL_INTERVAL = 0.05
_STARTUP_TIMEOUT = 10
_STARTUP_POLL_INTERVAL = 0.005
_PING_TIMEOUT = 10


@contextmanager
def run_embedded_redis(data_dir: Path | None = None, *, sync_each_write: bool = False) -> Iterator[str]:
    """Start Redis and yield its URL. It keeps an append-only file in `data_dir`, or nothing if that is None.

    With `sync_each_write`, it calls fsync after every write instead of once a second.
    """
    with ExitStack() as stack:
        executable = find_redis_server()
        # Socket paths are limited to about 100 bytes, so the socket cannot be in the data directory.
        socket_directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="freshrec-")))
        socket_path = socket_directory / _SOCKET_NAME
        working_directory = data_dir or socket_directory
        working_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        log_path = working_directory / "redis.log"
        lock_file = stack.enter_context((working_directory / _LOCK_NAME).open("w"))
        _acquire_lock(lock_file, working_directory)

        options = ["--port", "0", "--unixsocket", str(socket_path), "--unixsocketperm", "600", "--save", ""]
        options += ["--appendonly", "yes" if data_dir else "no"]
        options += ["--appendfsync", "always" if sync_each_write else "everysec"]
        process = subprocess.Popen(
            ["sh", "-c", _WRAPPER_SCRIPT, "sh", socket_directory, executable, *options],
            cwd=working_directory,
            stdin=subprocess.PIPE,
            stdout=stack.enter_context(log_path.open("w")),
            stderr=subprocess.STDOUT,
            pass_fds=[lock_file.fileno()],  # The directory stays locked for as long as Redis writes to it.
            start_new_session=True,  # Ctrl-C must leave Redis running while the pipeline drains.
            umask=0o077,
        )
        stack.enter_context(process)
        _wait_until_loaded(socket_path, log_path)

        if data_dir:
            # Other processes find the running server through this link.
            socket_link = data_dir / _SOCKET_NAME
            socket_link.unlink(missing_ok=True)
            socket_link.symlink_to(socket_path)
            stack.callback(socket_link.unlink, missing_ok=True)
        yield _format_url(socket_path)


@contextmanager
def attach_or_start_redis(data_dir: Path) -> Iterator[str]:
    """Yield the URL of the Redis that is running on `data_dir`, starting one for the block if none is."""
    if not (data_dir / _LOCK_NAME).exists():
        raise StoreError(
            f"{data_dir} holds no freshrec data. Make some with: freshrec run FILE --data-dir DIR"
        )
    socket_path = (data_dir / _SOCKET_NAME).resolve()
    if _send_ping(socket_path) == _PONG:
        yield _format_url(socket_path)
    else:
        with run_embedded_redis(data_dir) as url:
            yield url


def _format_url(socket_path: Path) -> str:
    return f"unix://{quote(str(socket_path))}"


def _acquire_lock(lock_file: IO[str], directory: Path) -> None:
    deadline = time.monotonic() + _LOCK_TIMEOUT
    while True:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise StoreError(
                    f"Another freshrec is using {directory}. Stop it, or use another --data-dir."
                ) from None
            time.sleep(_LOCK_POLL_INTERVAL)


def _wait_until_loaded(socket_path: Path, log_path: Path) -> None:
    deadline = time.monotonic() + _STARTUP_TIMEOUT
    while (reply := _send_ping(socket_path)) != _PONG:
        if reply:  # Redis is running, and still loading its data.
            deadline = time.monotonic() + _STARTUP_TIMEOUT
        if time.monotonic() > deadline:
            last_log_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
            raise StoreError(f"The embedded Redis did not start: {last_log_line}")
        time.sleep(_STARTUP_POLL_INTERVAL)


def _send_ping(socket_path: Path) -> bytes:
    """Return Redis's reply to PING, or empty bytes if `socket_path` is unreachable."""
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_PING_TIMEOUT)
            connection.connect(str(socket_path))
            connection.sendall(b"PING\r\n")
            return connection.recv(256).strip()
    except OSError:
        return b""
