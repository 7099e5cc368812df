"""Adaptive batch sizes that keep each ranking call within a time budget."""

# Seconds per batch. A query may have to wait for a whole batch, so the budget is lower while they arrive.
_TIME_BUDGET = 0.010
_TIME_BUDGET_WITH_QUERIES = 0.003
_PUBLISH_SECONDS_PER_LIST = 30e-6  # to store and send a list, which also delays the next buyer
_INITIAL_SECONDS_PER_LIST = 1e-4
_MIN_BATCH_SECONDS = 1e-6  # Prevents a division by zero.

_INITIAL_TOUCHED_LIMIT = 64
_MIN_TOUCHED_LIMIT = 16
_MAX_TOUCHED_LIMIT = 2000
_MAX_GROWTH_FACTOR = 2  # of `touched_limit`, per batch

_BUSY_FILL_FRACTION = 1 / 4  # of a batch's capacity, up to which scans fill it unless input is idle
_MIN_SCAN_FRACTION = 1 / 16  # of a batch's capacity
_MIN_SCAN_LIMIT = 4


class BatchSizer:
    """Derives the next batch's limits on touched and scanned users from the cost of the last batch."""

    def __init__(self) -> None:
        self.touched_limit = _INITIAL_TOUCHED_LIMIT
        self._seconds_per_list = _INITIAL_SECONDS_PER_LIST
        self._time_budget = _TIME_BUDGET

    def compute_scan_limit(self, touched_count: int, *, is_idle: bool) -> int:
        """Return how many scanned users may join a batch of `touched_count` touched users.

        They fill a small batch, to full capacity only if `is_idle`. A minimum keeps touched users
        from starving the scans.
        """
        capacity = self._time_budget / (self._seconds_per_list + _PUBLISH_SECONDS_PER_LIST)
        target_size = capacity if is_idle else capacity * _BUSY_FILL_FRACTION
        return int(max(target_size - touched_count, capacity * _MIN_SCAN_FRACTION, _MIN_SCAN_LIMIT))

    def record_batch(self, list_count: int, seconds: float, *, has_recent_query: bool) -> None:
        """Update the limits after ranking `list_count` lists took `seconds` of CPU time."""
        self._time_budget = _TIME_BUDGET_WITH_QUERIES if has_recent_query else _TIME_BUDGET
        self._seconds_per_list = max(seconds, _MIN_BATCH_SECONDS) / max(list_count, 1)
        target_limit = max(self._time_budget / self._seconds_per_list, _MIN_TOUCHED_LIMIT)
        self.touched_limit = int(
            min(target_limit, _MAX_GROWTH_FACTOR * self.touched_limit, _MAX_TOUCHED_LIMIT)
        )
