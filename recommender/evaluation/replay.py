"""The replay protocol: each test basket is scored against a list computed from strictly earlier events.

A basket is all purchases of one user at one timestamp. Times are Unix milliseconds.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from recommender.evaluation.errors import TooLittleDataError
from recommender.evaluation.history import History
from recommender.evaluation.metrics import Accuracy, compute_accuracy
from recommender.evaluation.replayer import Replayer, group_indexes_by_key
from recommender.events import SECOND
from recommender.native.arrays import Array
from recommender.policies.deferral import MAX_DEFERRAL_SECONDS, compute_idle_timeout, is_minor_change
from recommender.settings import Settings

_CHANGE_SAMPLE_SIZE = 1000

ProgressCallback = Callable[[float], None]  # receives the completed fraction of the work


class ReplayAccuracy(NamedTuple):
    """The result of the replay protocol for one ranker."""

    on_demand: Accuracy  # of lists computed just before each basket
    as_delivered: Accuracy  # of the last lists that the pipeline would have published
    messages: int  # the estimated number of lists published in the test period


class _ChangeSample(NamedTuple):
    """Sampled users, each with two times at which their lists are compared."""

    users: Array
    times_before: Array
    times_after: Array
    weights: Array  # the number of (user, interval) pairs that each sample represents


def compute_lists_at_times(
    history: History, settings: Settings, users: Array, times: Array, progress: ProgressCallback | None = None
) -> Array:
    """Return a row of items for each of `users`, from the events strictly before its `times` entry."""
    replayer = Replayer(history, settings)
    lists = np.empty((len(users), settings.top), np.int32)
    completed_count = 0
    for time, rows in group_indexes_by_key(times):
        replayer.replay_until(time)
        lists[rows] = replayer.rank(users[rows]).items
        completed_count += len(rows)
        if progress:
            progress(completed_count / len(users))
    return lists


class ReplayEvaluator:
    """Evaluates rankers on the baskets of returning users in the test period of a history.

    `users`, `times` and `relevant_items` have one entry for each test basket, in time order.
    """

    def __init__(self, history: History, base_settings: Settings, max_baskets: int | None = None) -> None:
        """Sample up to `max_baskets` test baskets. `base_settings.repeats` decides if owned items count."""
        self.history = history
        self._test_start = history.test_start
        purchases = history.purchases
        purchases = purchases[np.lexsort((purchases["time"], purchases["user"]))]
        users = purchases["user"].astype(np.int64)
        times = purchases["time"].astype(np.int64)
        items = purchases["item"].astype(np.int64)

        buyers, first_positions = np.unique(users, return_index=True)
        self._buyers_by_first_purchase = buyers[np.argsort(times[first_positions])]
        self._first_purchase_times = np.sort(times[first_positions])

        is_basket_start = np.append(True, (users[1:] != users[:-1]) | (times[1:] != times[:-1]))
        basket_starts = np.flatnonzero(is_basket_start)
        basket_ends = np.append(basket_starts[1:], len(users))
        basket_users = users[basket_starts]
        basket_times = times[basket_starts]
        is_in_test_period = basket_times >= self._test_start
        self._test_period_basket_count = int(is_in_test_period.sum())
        is_returning_user = np.append(False, basket_users[1:] == basket_users[:-1])
        sampled_baskets = np.flatnonzero(is_returning_user & is_in_test_period)
        if max_baskets and len(sampled_baskets) > max_baskets:
            rng = np.random.default_rng(0)
            sampled_baskets = np.sort(rng.choice(sampled_baskets, max_baskets, replace=False))

        # Only item ownership is needed here, so use the cheapest ranker.
        replayer = Replayer(history, base_settings.model_copy(update={"ranker": "trending"}))
        test_baskets = []
        self.relevant_items: list[Array] = []
        for time, positions in group_indexes_by_key(basket_times[sampled_baskets]):
            replayer.replay_until(time)
            for basket in sampled_baskets[positions]:
                basket_items = items[basket_starts[basket] : basket_ends[basket]]
                relevant_items = replayer.filter_recommendable_items(basket_users[basket], basket_items)
                if len(relevant_items):
                    self.relevant_items.append(relevant_items)
                    test_baskets.append(basket)
        if not test_baskets:
            raise TooLittleDataError("no returning user buys something new in its last 20%")
        self.users = basket_users[test_baskets]
        self.times = basket_times[test_baskets]
        self._previous_basket_times = basket_times[np.array(test_baskets) - 1]

    def compute_lists(self, settings: Settings, progress: ProgressCallback | None = None) -> Array:
        """Return the on-demand list for each test basket under `settings`, as a matrix of item indexes."""
        return compute_lists_at_times(self.history, settings, self.users, self.times, progress)

    def score_lists(self, lists: Array) -> Accuracy:
        """Return the accuracy of `lists`, which has one row of item indexes for each test basket."""
        return compute_accuracy(lists, self.relevant_items, self.users, len(self.history.item_ids))

    def evaluate(self, settings: Settings, progress: ProgressCallback | None = None) -> ReplayAccuracy:
        """Return the on-demand and delivered accuracy and the message count of `settings`, in one replay."""
        event_times = np.unique(self.history.interactions["time"])
        scan_times, flush_times = self._simulate_deferral(event_times)

        # The delivered list dates from the user's previous basket or from the last flush, whichever is later.
        last_flush_times = flush_times[np.searchsorted(flush_times, self.times) - 1]
        delivery_times = np.maximum(self._previous_basket_times, last_flush_times) + 1
        # It equals the on-demand list unless an event occurred in between.
        is_stale = np.searchsorted(event_times, delivery_times) < np.searchsorted(event_times, self.times)

        scan_sample = self._sample_changes(scan_times)
        flush_sample = self._sample_changes(flush_times)
        requests = [
            (self.users, self.times),
            (self.users[is_stale], delivery_times[is_stale]),
            (scan_sample.users, scan_sample.times_before),
            (scan_sample.users, scan_sample.times_after),
            (flush_sample.users, flush_sample.times_before),
            (flush_sample.users, flush_sample.times_after),
        ]
        all_users = np.concatenate([users for users, _ in requests])
        all_times = np.concatenate([times for _, times in requests])
        all_lists = compute_lists_at_times(self.history, settings, all_users, all_times, progress)
        request_ends = np.cumsum([len(users) for users, _ in requests])
        on_demand_lists, stale_lists, before_scan, after_scan, before_flush, after_flush = np.split(
            all_lists, request_ends[:-1]
        )

        delivered_lists = on_demand_lists.copy()
        delivered_lists[is_stale] = stale_lists
        # A message is sent for each basket, each major change at a full scan and each minor one at a flush.
        major_change_count = ~is_minor_change(before_scan, after_scan) @ scan_sample.weights
        is_deferred = (before_flush != after_flush).any(axis=1) & is_minor_change(before_flush, after_flush)
        deferred_change_count = is_deferred @ flush_sample.weights
        return ReplayAccuracy(
            on_demand=self.score_lists(on_demand_lists),
            as_delivered=self.score_lists(delivered_lists),
            messages=self._test_period_basket_count + round(major_change_count + deferred_change_count),
        )

    def _simulate_deferral(self, event_times: Array) -> tuple[Array, Array]:
        """Return the time of the last event before each full scan, and before each flush of deferred changes.

        Both arrays start with a time before the first of the sorted, distinct `event_times`.
        """
        idle_timeout = compute_idle_timeout(len(self._first_purchase_times)) * SECOND
        precedes_idle_period = np.diff(event_times) >= idle_timeout
        precedes_deadline = np.diff(event_times // (MAX_DEFERRAL_SECONDS * SECOND)) > 0
        start_time = event_times[0] - 1
        scan_times = np.append(start_time, event_times[:-1][precedes_idle_period | precedes_deadline])
        flush_times = np.append(start_time, event_times[:-1][precedes_deadline])
        return scan_times, flush_times

    def _sample_changes(self, times: Array) -> _ChangeSample:
        """Sample test-period intervals between consecutive `times`, each with a user known by its end."""
        rng = np.random.default_rng(0)
        interval_ends = np.flatnonzero(times[1:] >= self._test_start) + 1
        sampled_ends = rng.choice(interval_ends, _CHANGE_SAMPLE_SIZE if len(interval_ends) else 0)
        known_user_counts = np.searchsorted(self._first_purchase_times, times[sampled_ends], "right")
        return _ChangeSample(
            users=self._buyers_by_first_purchase[rng.integers(known_user_counts)],
            times_before=times[sampled_ends - 1] + 1,
            times_after=times[sampled_ends] + 1,
            weights=known_user_counts * len(interval_ends) / _CHANGE_SAMPLE_SIZE,
        )
