"""Distinguish live purchases from backfilled history, for notifications and the latency and hit metrics."""

from collections.abc import Callable

import numpy as np

from recommender.events import HOUR, EventType
from recommender.index.index import Index
from recommender.native.arrays import Array, ensure_capacity
from store.event_log.log import LogEntry

# Every shop has some late purchases. The tolerance for them is the larger of a constant and a per-user rate.
MIN_LATE_PURCHASE_TOLERANCE = 10
USERS_PER_LATE_PURCHASE = 1000
_REPLAY_INCREMENT = 2**30  # Exceeds any tolerance.

# Takes the user indexes and the item indexes of one entry's live purchases.
LivePurchaseListener = Callable[[Array, Array], None]


class BackfillDetector:
    """Classifies the purchases of each log entry as live or late.

    A purchase is late if it is over an hour older than its entry, or if the entry is a replay: the store is
    recovering, or stream time is over an hour behind the store's time.
    """

    def __init__(self) -> None:
        self.backfill_count = 0  # Rises by 1 per late purchase, and by _REPLAY_INCREMENT per replayed entry.
        self.last_import_position = 0  # the last log position at which a backlog exceeded the tolerance
        # By user: `sent_at` of their last entry in Unix milliseconds if their purchases were live, else 0.
        self.live_sent_at: Array = np.zeros(0, np.int64)
        self._backlog_late_count = 0
        self._is_replaying = False
        # `backfill_count` and the store's time at the last entry with late purchases or of a recovery.
        self._last_backfill_count = 0
        self._last_backfill_time = 0

    def is_live_launch(self, ranked_counts: Array, launch_times: Array) -> Array:
        """Return a mask of the `launch_times` that followed the last backfill and may be announced.

        `ranked_counts` holds `backfill_count` as of each user's previous ranking. Entries that only kept the
        stream time in the past since then do not matter, because the launch itself ends that period.
        """
        is_ranked_since_backfill = ranked_counts >= self._last_backfill_count
        is_after_backfill = launch_times >= self._last_backfill_time - HOUR
        return np.asarray(is_ranked_since_backfill & is_after_backfill & (not self._is_replaying))

    def ensure_capacity(self, user_count: int) -> None:
        """Extend `live_sent_at` to at least `user_count` users."""
        self.live_sent_at = ensure_capacity(self.live_sent_at, user_count)

    def record_entry(
        self,
        entry: LogEntry,
        touched_users: Array,
        index: Index,
        on_live_purchases: LivePurchaseListener | None,
    ) -> None:
        """Classify the purchases of `entry`, which has been applied to `index` and names `touched_users`."""
        is_replay = entry.is_recovering or 0 < entry.stream_time < entry.store_time - HOUR
        purchases = entry.events.lines[entry.events.lines["event_type"] == EventType.PURCHASE]
        is_live = (purchases["time"] >= entry.store_time - HOUR) & (not is_replay)
        late_count = int(np.count_nonzero(~is_live))

        self.backfill_count += late_count
        # When a launch ends a replay, the jump of the stream time changes lists too.
        if is_replay or (self._is_replaying and not len(purchases)):
            self.backfill_count += _REPLAY_INCREMENT
        self._is_replaying = is_replay
        if late_count or entry.is_recovering:
            self._last_backfill_count = self.backfill_count
            self._last_backfill_time = entry.store_time

        self._backlog_late_count += late_count
        tolerance = max(MIN_LATE_PURCHASE_TOLERANCE, len(index.users) // USERS_PER_LATE_PURCHASE)
        if self._backlog_late_count > tolerance:
            self.last_import_position = entry.position
        if not entry.is_lagging:
            self._backlog_late_count = 0

        self.live_sent_at[touched_users] = 0
        if is_live.any():
            buyers = index.users.get_indexes(entry.events.user_ids)[purchases["user"]]
            self.live_sent_at[buyers] = entry.sent_at
            self.live_sent_at[buyers[~is_live]] = 0  # One late purchase overrides a user's live ones.
            if on_live_purchases:
                live_items = index.items.get_indexes(entry.events.item_ids)[purchases["item"][is_live]]
                on_live_purchases(buyers[is_live], live_items)
