"""In-process counters and recent messages, for Prometheus and the dashboard."""

from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from recommender.native.arrays import Array
from recommender.policies.notification_caps import CapName
from store.tables.lists import OutgoingList
from store.tables.notifications import UserMessage
from streams.messages.schemas import Rejection
from streams.messages.timestamps import get_wall_time_ms

# Upper bounds of the latency histogram's buckets, in seconds.
LATENCY_BOUNDS = np.array(
    [0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300]
)
_MAX_RECENT_MESSAGES = 12


class RecentRejection(NamedTuple):
    """A summary of a rejection. It omits the record's value, which may contain a user id."""

    time: int  # Unix milliseconds
    reason: str
    location: str  # topic:partition:offset


class Metrics:
    """Totals since the process started, and the most recent messages of each kind.

    It is a Sink, which the pipeline chains after the one that delivers.
    """

    def __init__(self) -> None:
        self.event_counts: Counter[str] = Counter()  # by record kind
        self.rejection_counts: Counter[str] = Counter()  # by rejection code
        self.filtered_count = 0
        self.list_count = 0
        self.notification_count = 0
        self.withheld_counts: Counter[CapName] = Counter()  # notifications, by the cap that withheld them
        self.ranking_seconds = 0.0  # CPU time
        self.scored_purchase_count = 0  # live purchases by users who had a list
        self.hit_count = 0  # scored purchases whose item was on that list
        self.latency_counts = np.zeros(len(LATENCY_BOUNDS) + 1, np.int64)  # The last bucket is unbounded.
        self.latency_sum = 0.0  # seconds
        self.recent_lists: deque[UserMessage] = deque(maxlen=_MAX_RECENT_MESSAGES)
        self.recent_notifications: deque[UserMessage] = deque(maxlen=_MAX_RECENT_MESSAGES)
        self.recent_rejections: deque[RecentRejection] = deque(maxlen=_MAX_RECENT_MESSAGES)

    def record_latencies(self, seconds: Array) -> None:
        """Add the purchase-to-list latencies in `seconds` to the histogram."""
        buckets = np.searchsorted(LATENCY_BOUNDS, seconds)
        self.latency_counts += np.bincount(buckets, minlength=len(LATENCY_BOUNDS) + 1)
        self.latency_sum += float(seconds.sum())

    async def publish_lists(self, lists: list[OutgoingList]) -> None:
        """Count the delivered `lists`, and keep the first as a sample unless it is a tombstone."""
        self.list_count += len(lists)
        if lists and lists[0].message:
            self.recent_lists.append(UserMessage(lists[0].user_id, lists[0].message))

    async def send_notifications(self, notifications: list[UserMessage]) -> None:
        """Count the delivered `notifications`, and keep the last few."""
        self.notification_count += len(notifications)
        self.recent_notifications.extend(notifications[-_MAX_RECENT_MESSAGES:])

    async def send_rejections(self, rejections: list[Rejection]) -> None:
        """Count the delivered `rejections` by code, and keep summaries of the last few."""
        self.rejection_counts.update(rejection.code for rejection in rejections)
        for rejection in rejections[-_MAX_RECENT_MESSAGES:]:
            location = f"{rejection.topic}:{rejection.partition}:{rejection.offset}"
            self.recent_rejections.append(RecentRejection(get_wall_time_ms(), rejection.reason, location))

    def delete_users(self, user_ids: set[str]) -> None:
        """Remove the recent lists and notifications of `user_ids`."""
        for recent_messages in (self.recent_lists, self.recent_notifications):
            for message in list(recent_messages):
                if message.user_id in user_ids:
                    recent_messages.remove(message)
