"""Count an import's purchases and refunds by time, to report how many `retention` has deleted."""

from collections import Counter

import numpy as np

from recommender.events import SECOND, Events

_MINUTE = 60 * SECOND  # With a retention of a day or more, the cutoff is a multiple of this.


class EventTimeHistogram:
    """A histogram of event times. The cutoff advances during an import, so only the last one decides."""

    def __init__(self) -> None:
        self._line_counts: Counter[int] = Counter()  # by Unix minute, rounded up

    def record_events(self, events: Events) -> None:
        """Count the purchases and refunds of `events`."""
        minutes, line_counts = np.unique(-(-events.lines["time"] // _MINUTE), return_counts=True)
        self._line_counts.update(dict(zip(minutes.tolist(), line_counts.tolist(), strict=True)))

    def count_expired_lines(self, retention_cutoff: int) -> int:
        """Return how many were dated at or before `retention_cutoff`, in Unix milliseconds."""
        return sum(
            count for minute, count in self._line_counts.items() if minute * _MINUTE <= retention_cutoff
        )
