"""Check a notification against the replica's current state, which may have changed since it was queued."""

import numpy as np

from recommender.native.arrays import Array
from streams.messages.schemas import Notification
from streams.messages.timestamps import parse_time
from streams.replica.backfill_detector import MIN_LATE_PURCHASE_TOLERANCE, USERS_PER_LATE_PURCHASE
from streams.replica.replica import Replica
from streams.shards.candidate_pool import Candidate
from streams.shards.published_state import PublishedState


class CandidateValidator:
    """Shared by a `Notifier` and its pool. It references neither, so that no cycle retains the replica."""

    def __init__(self, replica: Replica, published: PublishedState) -> None:
        self._replica = replica
        self._index = replica.index
        self._published = published

    def is_candidate_valid(self, candidate: Candidate) -> bool:
        """Return whether the item of `candidate` is still listed and allowed, with no backfill since."""
        is_listed = candidate.item in self._published.items[candidate.user]
        has_no_backfill = self.has_no_backfill_since(candidate.backfill_count + MIN_LATE_PURCHASE_TOLERANCE)
        return bool(is_listed and has_no_backfill and self._is_recommendable(candidate.user, candidate.item))

    def is_message_valid(self, message: Notification) -> bool:
        """Return whether the stored `message` is unexpired, and its item is still allowed for its user."""
        (user,) = self._index.users.get_indexes([message.user_id])
        (item,) = self._index.items.get_indexes([message.item_id])
        is_unexpired = parse_time(message.expires_at) > self._replica.store_time
        return is_unexpired and min(user, item) >= 0 and self._is_recommendable(user, item)

    def has_no_backfill_since(self, backfill_count: Array | int) -> Array:
        """Return whether the detector's count exceeds `backfill_count` by no more than the tolerance."""
        tolerance = len(self._index.users) // USERS_PER_LATE_PURCHASE
        return np.asarray(self._replica.backfill_detector.backfill_count - backfill_count <= tolerance)

    def _is_recommendable(self, user: int, item: int) -> bool:
        """Return whether `item` is eligible, and `user` has a non-empty row and does not own `item`."""
        owned_items = self._index.get_owned_items(user)
        is_excluded = item in owned_items or self._index.has_returned_item(user, item)
        return bool(self._index.is_eligible(item) and len(owned_items) and not is_excluded)
