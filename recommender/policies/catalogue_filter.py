"""Reject the notification candidates that are side effects of catalogue changes, such as a feed reload."""

import numpy as np

from recommender.index.index import Index
from recommender.native.arrays import Array, ensure_capacity
from recommender.policies.notifications import BACK_IN_STOCK, LAUNCH, NotificationCandidates

_NEVER_RANKED = 2**62  # later than every version, because no item can have left this user's list


class CatalogueChangeFilter:
    """Rejects items that only return to a list after a withdrawal, or only replace a withdrawn item."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._ranked_versions: Array = np.zeros(0, np.int64)  # by user: `availability.version` when ranked

    def filter_candidates(self, users: Array, candidates: NotificationCandidates, is_refill: Array) -> Array:
        """Record that `users` were ranked, and return a mask of the `candidates` that may be notified.

        `is_refill` marks the `users` who have no new events, and whose previous list has an ineligible item.
        """
        availability = self._index.availability
        self._ranked_versions = ensure_capacity(self._ranked_versions, len(self._index.users), _NEVER_RANKED)
        previous_versions = self._ranked_versions[users[candidates.rows]]
        self._ranked_versions[users] = availability.version

        is_new_offer = availability.is_offered_after(candidates.items, previous_versions)
        is_first_launch = (candidates.reasons == LAUNCH) & ~availability.was_withdrawn(candidates.items)
        is_announcement = (candidates.reasons == BACK_IN_STOCK) | is_first_launch
        return np.where(is_new_offer, is_announcement, ~is_refill[candidates.rows])
