"""Measure the age, delivery latency and hit rate of a shard processor's lists."""

import time

import numpy as np

from recommender.native.arrays import Array, ensure_capacity
from streams.common.metrics import Metrics
from streams.messages.timestamps import get_wall_time_ms
from streams.replica.replica import Replica
from streams.shards.published_state import PublishedState

_TIME_RESOLUTION = 0.25  # Seconds per unit of a ranking time. A uint32 then covers 34 years.


class ListMetrics:
    """Tracks when each user was last ranked, and reports latencies and hits to `metrics`."""

    def __init__(
        self, replica: Replica, published: PublishedState, metrics: Metrics, saved_position: int
    ) -> None:
        """Register for the live purchases of `replica`, and treat events to `saved_position` as ranked."""
        self._replica = replica
        self._published = published
        self._metrics = metrics
        self._started_at = time.monotonic()
        self._ranking_times: Array = np.zeros(0, np.uint32)  # by user, in units since `_started_at`
        replica.has_unranked_events = replica.user_positions > saved_position
        self._all_current_at = time.monotonic()
        replica.backfill_detector.on_live_purchases = self._count_hits

    def record_ranking(self, users: Array) -> Array:
        """Record a ranking of `users`. Return a mask of those with events since their previous one."""
        replica = self._replica
        self._ranking_times = ensure_capacity(self._ranking_times, len(replica.index.users))
        has_new_events: Array = replica.has_unranked_events[users]
        replica.has_unranked_events[users] = False
        self._ranking_times[users] = (time.monotonic() - self._started_at) // _TIME_RESOLUTION
        return has_new_events

    def record_delivery(self, sent_at: Array) -> None:
        """Record the latency since each `sent_at`, in Unix milliseconds. Zeros (not live) are skipped."""
        live_sent_at = sent_at[sent_at > 0]
        if len(live_sent_at):
            latencies_ms = np.maximum(get_wall_time_ms() - live_sent_at, 0)
            self._metrics.record_latencies(latencies_ms / 1000)

    def record_all_current(self) -> None:
        """Record that no list is stale or deferred now."""
        self._all_current_at = time.monotonic()

    def compute_list_ages(self, stale_users: Array, list_count: int) -> Array:
        """Return `list_count` ages in seconds: those of the lists of `stale_users`, followed by zeros.

        An age is the time since the list was last known to be current.
        """
        ages = np.zeros(list_count)
        self._ranking_times = ensure_capacity(self._ranking_times, len(self._replica.index.users))
        ranked_at = self._started_at + self._ranking_times[stale_users] * _TIME_RESOLUTION
        ages[: len(stale_users)] = time.monotonic() - np.maximum(ranked_at, self._all_current_at)
        return ages

    def _count_hits(self, users: Array, items: Array) -> None:
        """Count the purchases of `items` by `users` who have a list, and those whose item was on it."""
        has_list = self._published.has_list(users)
        is_hit = self._published.items[users[has_list]] == items[has_list, None]
        self._metrics.scored_purchase_count += int(has_list.sum())
        self._metrics.hit_count += int(is_hit.sum())
