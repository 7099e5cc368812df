"""Stall detection. A stalled worker keeps its partitions, so it must fail for Kafka to reassign them."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from streams.common.errors import StalledError

STALL_TIMEOUT = 120  # in checks, which are a second apart
_CHECK_PERIOD = 1.0  # seconds


@dataclass(eq=False)
class ProgressMonitor:
    """The progress of one monitored activity."""

    activity: str  # the subject of the error message
    # Checks are counted instead of elapsed time, so that a paused process does not appear stalled.
    stalled_check_count: int = 0

    def record_progress(self) -> None:
        """Restart the stall timeout."""
        self.stalled_check_count = 0


class Watchdog:
    """Raises StalledError from `run` if a monitored activity neither ends nor reports progress in time."""

    def __init__(self) -> None:
        self._monitors: set[ProgressMonitor] = set()

    @contextmanager
    def monitor_activity(self, activity: str) -> Iterator[ProgressMonitor]:
        """Monitor the body of the `with` statement under the name `activity`."""
        monitor = ProgressMonitor(activity)
        self._monitors.add(monitor)
        try:
            yield monitor
        finally:
            self._monitors.remove(monitor)

    async def run(self, is_suspended: Callable[[], bool]) -> None:
        """Check every activity periodically. A check resets the timeouts if `is_suspended()` is true."""
        while True:
            await asyncio.sleep(_CHECK_PERIOD)
            for monitor in self._monitors:
                if is_suspended():
                    monitor.record_progress()
                else:
                    monitor.stalled_check_count += 1
                if monitor.stalled_check_count > STALL_TIMEOUT:
                    raise StalledError(f"{monitor.activity} has made no progress for {STALL_TIMEOUT} s.")
