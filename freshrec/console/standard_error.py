"""A standard error that never blocks a long-running process, even if nothing reads it."""

import atexit
import io
import logging
import os
import sys
import threading
from collections.abc import Buffer
from concurrent import futures
from functools import partial

from freshrec.console.background_writer import BackgroundWriter

_log = logging.getLogger(__name__)

_MAX_BUFFERED_BYTES = 1_000_000
_WRITE_TIMEOUT = 0.05  # seconds
_EXIT_TIMEOUT = 2.0  # seconds


class NonBlockingFile(io.RawIOBase):
    """Buffers up to `max_buffered_bytes` while `descriptor` is blocked, then drops lines and counts them."""

    def __init__(self, descriptor: int, max_buffered_bytes: int = _MAX_BUFFERED_BYTES) -> None:
        self._descriptor = descriptor
        self._max_buffered_bytes = max_buffered_bytes
        self._writer = BackgroundWriter(self.fileno)
        self._lock = threading.RLock()
        self._buffered_bytes = 0
        self._dropped_line_count = 0
        self._last_write: futures.Future[None] | None = None

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, buffer: Buffer) -> int:
        """Queue `buffer`, and wait briefly for the write unless an earlier one is still blocked."""
        data = bytes(buffer)
        with self._lock:
            is_blocked = self._last_write is not None and not self._last_write.done()
            if is_blocked and self._buffered_bytes + len(data) > self._max_buffered_bytes:
                self._dropped_line_count += data.count(b"\n")
                return len(data)
            self._buffered_bytes += len(data)
            future = self._writer.submit_write(data)
            self._last_write = future
        future.add_done_callback(partial(self._finish_write, len(data)))
        if not is_blocked:
            futures.wait([future], _WRITE_TIMEOUT)
        return len(data)

    def wait_until_written(self, timeout: float) -> None:
        """Wait up to `timeout` seconds until the buffer is empty."""
        if self._last_write:
            futures.wait([self._last_write], timeout)

    def _finish_write(self, byte_count: int, _: futures.Future[None]) -> None:
        with self._lock:
            self._buffered_bytes -= byte_count
            dropped_line_count = 0 if self._buffered_bytes else self._dropped_line_count
            self._dropped_line_count -= dropped_line_count
        if dropped_line_count:
            fields = {"event": "log_dropped", "count": dropped_line_count}
            _log.warning("Dropped %(count)d log lines while standard error was not being read.", fields)


def make_standard_error_non_blocking() -> None:
    """Replace `sys.stderr` for the rest of the process, so that logs, warnings and tracebacks all use it."""
    sys.stderr.flush()
    file = NonBlockingFile(sys.stderr.fileno())
    sys.stderr = io.TextIOWrapper(file, sys.stderr.encoding, "backslashreplace", line_buffering=True)
    atexit.register(file.wait_until_written, _EXIT_TIMEOUT)
