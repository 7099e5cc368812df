"""The availability history of items: outages, withdrawals and bans. Times are Unix milliseconds.

An item's latest outage is the derived catalogue field `outage`, so it is checkpointed and exported atomically
with `available`. It changes only when a change supersedes `available: false`. A replayed change supersedes
nothing, and neither does the first change of an item, so replaying the log or loading a checkpoint is safe.
"""

import numpy as np

from recommender.events import MIN_TIME, ItemChange
from recommender.index.catalogue import Catalogue
from recommender.native.arrays import Array, ensure_capacity
from recommender.structures.vocabulary import UNKNOWN

OUTAGE_FIELD = "outage"  # [start time, end time or _ONGOING]
_ONGOING = MIN_TIME
_NO_OUTAGE = (_ONGOING, _ONGOING)

_ITEM_HISTORY = np.dtype(
    [
        ("outage_start", "i8"),
        ("outage_end", "i8"),
        ("offered_version", "i8"),  # the `version` at which the item last became offered or got a launch time
        ("was_withdrawn", "?"),  # This process has seen the item stop being offered while it was eligible.
        ("is_banned", "?"),  # `recommendable` is false.
    ]
)
_NEW_ITEM_HISTORY = np.array((*_NO_OUTAGE, 0, False, False), _ITEM_HISTORY)


class AvailabilityHistory:
    """Derives outages from the changes to `catalogue`, and answers queries by item index."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._items: Array = np.full(1, _NEW_ITEM_HISTORY)  # by item, with a trailing record for UNKNOWN
        self.version = 0  # Rises with each batch of item changes. It is local to this process.
        self.last_ban_version = 0  # the `version` at which an item last became banned, or 0

    def ensure_item_count(self, item_count: int) -> None:
        """Extend the per-item state to at least `item_count` items."""
        self._items = ensure_capacity(self._items, item_count + 1, _NEW_ITEM_HISTORY)

    def apply_change(self, change: ItemChange) -> None:
        """Apply `change` to the catalogue, and update `outage` if it supersedes `available: false`."""
        catalogue = self._catalogue
        item_id = change.item_id
        if "available" not in change.fields or catalogue.get_value(item_id, "available", True):
            catalogue.apply_change(change)
            return
        previous_entry = catalogue[item_id]["available"]
        catalogue.apply_change(change)
        entry = catalogue[item_id]["available"]
        if entry == previous_entry:
            return
        outage = catalogue.get_value(item_id, OUTAGE_FIELD)
        start = outage[0] if outage and outage[1] == _ONGOING else previous_entry[0]
        end = entry[0] if catalogue.get_value(item_id, "available") else _ONGOING
        catalogue.apply_change(change._replace(fields={OUTAGE_FIELD: [start, end]}))

    def record_batch(self, items: Array, item_ids: list[str], before: Array, after: Array) -> None:
        """Record a batch of applied changes to `items`, whose ITEM records were `before` and are `after`."""
        get_value = self._catalogue.get_value
        self.version += 1
        outages = [get_value(item_id, OUTAGE_FIELD, _NO_OUTAGE) for item_id in item_ids]
        self._items["outage_start"][items], self._items["outage_end"][items] = np.array(outages).T

        is_new_offer = (after["offered"] & ~before["offered"]) | (
            after["launched_at"] != before["launched_at"]
        )
        self._items["offered_version"][items[is_new_offer]] = self.version
        self._items["was_withdrawn"][items[before["eligible"] & ~after["offered"]]] = True

        is_banned = np.array([not get_value(item_id, "recommendable", True) for item_id in item_ids])
        if (is_banned & ~self.is_banned(items)).any():
            self.last_ban_version = self.version
        self._items["is_banned"][items] = is_banned

    def get_restock_times(self, items: Array, min_outage: float) -> Array:
        """Return the end of the last outage of each of `items` if it lasted `min_outage`, else MIN_TIME."""
        end_times = self._items["outage_end"][items]
        return np.where(end_times - self._items["outage_start"][items] >= min_outage, end_times, MIN_TIME)

    def is_offered_after(self, items: Array, versions: Array) -> Array:
        """Return a mask of the `items` that became offered, or got a launch time, after `versions`."""
        mask: Array = self._items["offered_version"][items] > versions
        return mask

    def was_withdrawn(self, items: Array) -> Array:
        """Return a mask of the `items` that this process has seen stop being offered while eligible."""
        return self._items["was_withdrawn"][items]

    def is_banned(self, items: Array | int) -> Array:
        """Return a mask of the `items` that are not `recommendable`. It is false for UNKNOWN."""
        return self._items["is_banned"][items]

    def mask_banned_items(self, items: Array) -> Array:
        """Return `items` with UNKNOWN in place of each banned item."""
        if not self.last_ban_version:
            return items
        return np.where(self.is_banned(items), UNKNOWN, items)
