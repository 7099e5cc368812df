"""A shard processor's record of the changes that the replica has applied since they were last drained."""

import time
from collections.abc import Iterable

import numpy as np

from recommender.index.index import Index
from recommender.native.arrays import Array, ensure_capacity
from recommender.structures.user_queue import UserQueue
from streams.common.timing import PipelineTiming
from streams.replica.backfill_detector import LivePurchaseListener

# Changes to larger accounts are throttled. Otherwise each purchase by a shop's guest account would have that
# account's whole history saved and ranked again.
LARGE_ACCOUNT_INTERACTIONS = 10_000


class ChangeSubscription:
    """Owns the sets of dirty users and items. `Replica.subscribe` creates it, and the replica fills it."""

    def __init__(
        self,
        index: Index,
        saved_position: int,
        on_live_purchases: LivePurchaseListener,
        timing: PipelineTiming,
    ) -> None:
        self._index = index
        self._timing = timing
        self.on_live_purchases: LivePurchaseListener | None = on_live_purchases
        # Every user whom the log names up to this position has been returned by `drain_users`.
        self.drained_position = saved_position
        self._recorded_position = saved_position
        self._last_drain_position = -1
        self._dirty_users = UserQueue()
        self._dirty_item_ids: set[str] = set()
        self._has_unranked_events: Array = np.zeros(0, bool)  # by user
        self._deferred_touched_users = UserQueue()
        self._deferred_changed_rows = UserQueue()
        self._large_accounts_due_at = 0.0

    @property
    def has_changes(self) -> bool:
        """Whether the replica has advanced since the last `drain_users`."""
        return self._last_drain_position != self._recorded_position

    @property
    def has_deferred_users(self) -> bool:
        """Whether changes to large accounts are waiting for a later drain."""
        return bool(self._deferred_touched_users or self._deferred_changed_rows)

    def record_changes(self, position: int, users: Array, item_ids: Iterable[str]) -> None:
        """Mark the distinct `users` and the `item_ids` as changed by the log up to `position`."""
        self._recorded_position = position
        self._has_unranked_events = ensure_capacity(self._has_unranked_events, len(self._index.users))
        self._has_unranked_events[users] = True
        self._dirty_users.add_users(users)
        self._dirty_item_ids.update(item_ids)

    def drain_users(self) -> tuple[Array, Array]:
        """Return the users whose interactions changed, and the users whose rating rows changed.

        `drained_position` does not advance while the interactions of a large account are deferred, so no
        checkpoint can skip them.
        """
        touched_users = self._defer_large_accounts(
            self._dirty_users.pop_users(), self._deferred_touched_users
        )
        changed_rows = self._defer_large_accounts(
            self._index.drain_changed_rows(), self._deferred_changed_rows
        )
        if self.has_deferred_users and time.monotonic() >= self._large_accounts_due_at:
            self._large_accounts_due_at = time.monotonic() + self._timing.large_account_period
            touched_users = np.union1d(touched_users, self._deferred_touched_users.pop_users())
            changed_rows = np.union1d(changed_rows, self._deferred_changed_rows.pop_users())
        self._last_drain_position = self._recorded_position
        if not self._deferred_touched_users:
            self.drained_position = self._recorded_position
        return touched_users, changed_rows

    def drain_item_ids(self) -> list[str]:
        """Return the ids of the items whose catalogue fields changed."""
        item_ids = list(self._dirty_item_ids)
        self._dirty_item_ids.clear()
        return item_ids

    def clear_new_events(self, users: Array) -> Array:
        """Return a mask of the `users` who have had events since the previous call for them."""
        has_new_events: Array = self._has_unranked_events[users]
        self._has_unranked_events[users] = False
        return has_new_events

    def stop_reporting_purchases(self) -> None:
        """Stop calling `on_live_purchases`. Changes are still recorded, for the round in progress."""
        self.on_live_purchases = None

    def _defer_large_accounts(self, users: Array, deferred_users: UserQueue) -> Array:
        """Add the large accounts among `users` to `deferred_users`, and return the other users."""
        is_large = self._index.count_interactions(users) > LARGE_ACCOUNT_INTERACTIONS
        if not is_large.any():
            return users
        deferred_users.add_users(users[is_large])
        other_users: Array = users[~is_large]
        return other_users
