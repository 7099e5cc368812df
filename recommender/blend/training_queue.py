"""The queue of baskets on which the model has not trained yet."""

import numpy as np

from recommender.blend.training import BASKET_DTYPE
from recommender.events import MIN_TIME
from recommender.native.arrays import Array, ensure_capacity
from recommender.native.jit import kernel

MAX_QUEUED_BASKETS = 40_000  # Older baskets are dropped.
MAX_BASKETS_ON_IMPORT = 4_000  # a lower limit, for callers whose first lists wait for training

_UNSORTED_DTYPE = np.dtype([("user", "i8"), ("time", "i8")])
_MAX_UNSORTED_BASKETS = 8 * MAX_QUEUED_BASKETS


class TrainingQueue:
    """Distinct baskets in time order, sorted lazily. A basket is one user's purchases at one time."""

    def __init__(self) -> None:
        self._baskets: Array = np.zeros(0, BASKET_DTYPE)
        self._unsorted = bytearray()  # records of _UNSORTED_DTYPE
        self._last_queued_times: Array = np.zeros(0, np.int64)  # by user

    def __bool__(self) -> bool:
        return len(self._baskets) > 0 or bool(self._unsorted)

    def add_changes(self, changes: Array, user_hashes: Array) -> None:
        """Queue the baskets of the added sales in `changes`. `user_hashes` orders baskets of equal time.

        A basket whose purchases arrive in consecutive calls is queued once.
        """
        self._last_queued_times = ensure_capacity(self._last_queued_times, len(user_hashes), MIN_TIME)
        new_baskets = np.empty(len(changes), _UNSORTED_DTYPE)
        basket_count = _collect_new_baskets(changes, self._last_queued_times, new_baskets)
        self._unsorted += new_baskets[:basket_count].view(np.uint8).data
        if len(self._unsorted) > _MAX_UNSORTED_BASKETS * _UNSORTED_DTYPE.itemsize:
            self._merge_unsorted(user_hashes)

    def pop_baskets(self, limit: int, max_backlog: int, user_hashes: Array) -> Array:
        """Drop all but the newest `max_backlog` baskets, then remove and return the oldest `limit`."""
        if self._unsorted:
            self._merge_unsorted(user_hashes)
        backlog = self._baskets[-max_backlog:]
        self._baskets = backlog[limit:]
        return backlog[:limit]

    def clear(self) -> None:
        """Drop all queued baskets."""
        self._baskets = self._baskets[:0]
        self._unsorted = bytearray()

    def _merge_unsorted(self, user_hashes: Array) -> None:
        unsorted = np.frombuffer(self._unsorted, _UNSORTED_DTYPE)
        users = np.concatenate([self._baskets["user"], unsorted["user"]])
        times = np.concatenate([self._baskets["time"], unsorted["time"]])
        users, times = _select_newest_baskets(users, times, user_hashes)
        self._baskets = np.empty(len(times), BASKET_DTYPE)
        self._unsorted = bytearray()
        self._baskets["user"] = users
        self._baskets["time"] = times
        self._baskets["previous_time"] = np.append(MIN_TIME, times)[np.searchsorted(times, times)]


def _select_newest_baskets(users: Array, times: Array, user_hashes: Array) -> tuple[Array, Array]:
    """Return the `users` and `times` of the newest MAX_QUEUED_BASKETS distinct baskets, in time order.

    Only the newest entries are sorted; their number grows until they include enough distinct baskets.
    """
    sort_count = MAX_QUEUED_BASKETS * 5 // 4
    while True:
        min_time = np.partition(times, -sort_count)[-sort_count] if sort_count < len(times) else MIN_TIME
        newest = np.flatnonzero(times >= min_time)
        order = newest[np.lexsort((users[newest], user_hashes[users[newest]], times[newest]))]
        differs_from_previous = (np.diff(times[order]) != 0) | (np.diff(users[order]) != 0)
        distinct = order[np.append(True, differs_from_previous)]
        if len(distinct) >= MAX_QUEUED_BASKETS or len(newest) == len(times):
            selected = distinct[-MAX_QUEUED_BASKETS:]
            return users[selected], times[selected]
        sort_count *= 4


@kernel
def _collect_new_baskets(changes: Array, last_queued_times: Array, baskets: Array) -> int:
    """Write the baskets of `changes` to `baskets`, except each user's last queued one. Return their count."""
    count = 0
    for position in range(len(changes)):
        user = changes[position].user
        time = changes[position].time
        is_duplicate = count > 0 and baskets[count - 1].user == user and baskets[count - 1].time == time
        if changes[position].added and time != last_queued_times[user] and not is_duplicate:
            baskets[count].user = user
            baskets[count].time = time
            count += 1
    for position in range(count):
        last_queued_times[baskets[position].user] = MIN_TIME
    for position in range(count):
        basket = baskets[position]
        last_queued_times[basket.user] = max(last_queued_times[basket.user], basket.time)
    return count
