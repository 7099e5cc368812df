"""The caps on notifications in any 24 hours, for each item and in total, and their allocation by strength."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from recommender.events import HOUR
from recommender.notification_settings import NotificationSettings

CapName = Literal["item_cap", "total_cap"]
# (hours since the Unix epoch, notification count), oldest first.
HourlyCounts = list[tuple[int, int]]

_WINDOW_HOURS = 24  # The current hour counts too, so the window is at least this long.
_USERS_PER_ITEM_NOTIFICATION = 20
_MIN_ITEM_CAP = 100
_USERS_PER_NOTIFICATION = 5
_MIN_TOTAL_CAP = 500
_BUCKETS_PER_LOG_UNIT = 100  # Strengths in one bucket differ by at most 1%.
_MIN_STRENGTH = 1e-9


class Caps(NamedTuple):
    """The maximum numbers of notifications in any 24 hours."""

    item_cap: int
    total_cap: int


class HistogramBin(NamedTuple):
    """The number of candidates of `item_id` whose strength is in `bucket`."""

    item_id: str
    bucket: int
    candidate_count: int


def compute_caps(settings: NotificationSettings, user_count: int) -> Caps:
    """Return the caps in `settings`, or the defaults for a shop with `user_count` users."""
    return Caps(
        settings.notify_item_cap or max(user_count // _USERS_PER_ITEM_NOTIFICATION, _MIN_ITEM_CAP),
        settings.notify_total_cap or max(user_count // _USERS_PER_NOTIFICATION, _MIN_TOTAL_CAP),
    )


def compute_bucket(strength: float) -> int:
    """Return the histogram bucket of `strength`, on a logarithmic scale."""
    return math.floor(math.log(max(strength, _MIN_STRENGTH)) * _BUCKETS_PER_LOG_UNIT)


def count_recent(counts: HourlyCounts, now: int) -> int:
    """Return the sum of the `counts` in the window that ends at `now`, in Unix milliseconds."""
    return sum(count for _, count in _drop_expired(counts, now))


def add_count(counts: HourlyCounts, added_count: int, now: int) -> HourlyCounts:
    """Return `counts` with `added_count` more at `now`, in Unix milliseconds, and without expired hours."""
    count_by_hour = dict(_drop_expired(counts, now))
    count_by_hour[now // HOUR] = count_by_hour.get(now // HOUR, 0) + added_count
    return sorted(count_by_hour.items())


def allocate_caps(
    candidates: Sequence[tuple[str, float]],
    competitors: Iterable[HistogramBin],
    item_allowances: Mapping[str, int],
    total_allowance: int,
) -> list[CapName | None]:
    """Return for each (item id, strength) in `candidates` the cap that withholds it, or None if it is sent.

    The allowances are what remains of the caps, and go to the strongest first. `competitors` are decided
    later or by other workers, and have their share set aside. Within a bucket, `candidates` precede them.
    """
    # Each entry is (bucket, strength, index into `candidates` or None, item id, candidate count).
    entries: list[tuple[int, float, int | None, str, int]] = [
        (compute_bucket(strength), strength, index, item_id, 1)
        for index, (item_id, strength) in enumerate(candidates)
    ]
    entries += [(bucket, -math.inf, None, item_id, count) for item_id, bucket, count in competitors]
    entries.sort(key=lambda entry: entry[:2], reverse=True)

    remaining_by_item = dict(item_allowances)
    withholding_caps: list[CapName | None] = [None] * len(candidates)
    for _, _, index, item_id, count in entries:
        granted_count = min(count, remaining_by_item[item_id], total_allowance)
        if granted_count > 0:
            remaining_by_item[item_id] -= granted_count
            total_allowance -= granted_count
        elif index is not None:
            withholding_caps[index] = "item_cap" if remaining_by_item[item_id] <= 0 else "total_cap"
    return withholding_caps


def _drop_expired(counts: HourlyCounts, now: int) -> HourlyCounts:
    return [(hour, count) for hour, count in counts if hour >= now // HOUR - _WINDOW_HOURS]
