"""Server processes that listen on a loopback TCP port."""

import signal
import socket
import subprocess
import time
from pathlib import Path

LOOPBACK = "127.0.0.1"

_START_TIMEOUT = 90  # seconds
_POLL_INTERVAL = 0.05  # seconds
_LOG_TAIL_LENGTH = 2000  # characters


def find_free_port() -> int:
    """Return a loopback port that is currently unused."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    """Return True if the loopback `port` accepts connections."""
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


class Server:
    """A process that runs `command` in the directory of `log_path`, and listens on `port`.

    As a context manager, it starts the process and returns `address`. It can be restarted within the block.
    """

    def __init__(self, command: list[str], port: int, log_path: Path, address: str) -> None:
        self._command = command
        self._port = port
        self._log_path = log_path
        self.address = address

    def __enter__(self) -> str:
        self.start()
        return self.address

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Start the process and wait until it listens. Raise RuntimeError if it exits or times out."""
        if is_listening(self._port):
            raise RuntimeError(f"Port {self._port} is in use. Stop its process, or choose another port.")
        with self._log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                self._command, stdout=log_file, stderr=log_file, cwd=self._log_path.parent
            )
        deadline = time.monotonic() + _START_TIMEOUT
        try:
            while not is_listening(self._port):
                if self.process.poll() is not None or time.monotonic() > deadline:
                    log_tail = self._log_path.read_text()[-_LOG_TAIL_LENGTH:]
                    raise RuntimeError(f"{self._command[0]} did not start:\n{log_tail}")
                time.sleep(_POLL_INTERVAL)
        except BaseException:
            self.stop(signal.SIGKILL)
            raise

    def stop(self, stop_signal: signal.Signals = signal.SIGTERM) -> None:
        """Send `stop_signal` to the process, and wait until it exits."""
        self.process.send_signal(stop_signal)
        self.process.wait()
