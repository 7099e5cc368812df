"""Write to a file descriptor on a daemon thread, so that a full pipe blocks neither the caller nor exit."""

import os
import select
import stat
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue


class BackgroundWriter:
    """Writes in order to the descriptor that `get_descriptor` returns. That call may block too.

    With `atomic_lines`, an exit during a blocked write cuts no line of up to PIPE_BUF bytes.
    """

    def __init__(self, get_descriptor: Callable[[], int], *, atomic_lines: bool = True) -> None:
        self._get_descriptor = get_descriptor
        self._atomic_lines = atomic_lines
        self._requests: SimpleQueue[tuple[bytes, Future[None]]] = SimpleQueue()
        threading.Thread(target=self._process_requests, daemon=True).start()

    def submit_write(self, data: bytes) -> Future[None]:
        """Return a future that completes when all of `data` is written, or fails with the `OSError`."""
        future: Future[None] = Future()
        self._requests.put((data, future))
        return future

    def _process_requests(self) -> None:
        try:
            descriptor = self._get_descriptor()
            is_chunked = self._atomic_lines and not stat.S_ISREG(os.fstat(descriptor).st_mode)
            open_error = None
        except OSError as error:
            open_error = error
        while True:
            data, future = self._requests.get()
            if not future.set_running_or_notify_cancel():
                continue
            try:
                if open_error:
                    raise open_error
                _write_all(descriptor, data, is_chunked)
            except OSError as error:
                future.set_exception(error)
            else:
                future.set_result(None)
            del data  # It may name a user who is erased before the next request.


def _write_all(descriptor: int, data: bytes, is_chunked: bool) -> None:
    """Write `data`. If `is_chunked`, write whole lines within PIPE_BUF, which a pipe accepts atomically."""
    view = memoryview(data)
    start = 0
    while start < len(data):
        end = len(data)
        if is_chunked:
            end = data.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or data.find(b"\n", start) + 1 or end
        try:
            start += os.write(descriptor, view[start:end])
        except BlockingIOError:  # The parent process has made the descriptor non-blocking.
            poller = select.poll()
            poller.register(descriptor, select.POLLOUT)
            poller.poll()
