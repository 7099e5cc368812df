"""Rules for which list changes may be deferred, and for how long.

The pipeline applies these rules, and the replay evaluation simulates them.
"""

from recommender.native.arrays import Array
from recommender.structures.vocabulary import UNKNOWN

MAX_DEFERRAL_SECONDS = 3600.0
_MINOR_CHANGE_FRACTION = 0.25  # of the list length; exclusive upper limit on the added items
_LISTS_PER_IDLE_SECOND = 5000
_MIN_IDLE_SECONDS = 0.25
_MAX_IDLE_SECONDS = 60.0


def compute_idle_timeout(list_count: int) -> float:
    """Return the seconds without input before a flush, which grow with the `list_count` it could publish."""
    return min(max(list_count / _LISTS_PER_IDLE_SECOND, _MIN_IDLE_SECONDS), _MAX_IDLE_SECONDS)


def compute_added_mask(before: Array, after: Array) -> Array:
    """Return a mask of the items in `after` that are absent from the same row of `before`.

    Both are matrices of item indexes with one list in each row, padded with UNKNOWN.
    """
    is_absent_before = (after[:, :, None] != before[:, None, :]).all(axis=2)
    added_mask: Array = (after != UNKNOWN) & is_absent_before
    return added_mask


def is_minor_change(before: Array, after: Array) -> Array:
    """For each row, return whether `after` keeps the first item of `before` and has under 25% new items."""
    has_same_first_item = after[:, 0] == before[:, 0]
    added_fractions = compute_added_mask(before, after).mean(axis=1)
    is_minor: Array = has_same_first_item & (added_fractions < _MINOR_CHANGE_FRACTION)
    return is_minor
