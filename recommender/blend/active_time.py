"""Active time: Unix time without the shop's quiet gaps, so that a gap does not age all earlier sales.

A quiet gap is a period without a sale that is longer than a day, and much longer than the usual spacing of
the shop's sales. The active time of a sale depends only on earlier sales, so it is valid for every cutoff.
"""

from typing import NamedTuple

import numpy as np

from recommender.events import HOUR
from recommender.native.arrays import Array, Record
from recommender.native.jit import gil_kernel, int64, jit_inline

HOUR_COUNT = 2**21  # Tables by Unix hour end in the year 2209. Other times share the last entry.

_MIN_GAP_HOURS = 24
_MIN_GAP_SPACINGS = 4  # in multiples of the mean spacing
_SPACING_SMOOTHING = 1 / 16  # the weight of the latest spacing in that exponential moving average


class HourlySales(NamedTuple):
    """The shop's sale counts, from which `update_quiet_gaps` derives the gaps."""

    counts: Array  # by Unix hour
    bounds: Array  # the first and the last hour that ever had a sale

    @classmethod
    def allocate(cls) -> HourlySales:
        """Return counts of zero."""
        return cls(np.zeros(HOUR_COUNT, np.int32), np.array([HOUR_COUNT, 0]))


@gil_kernel
def update_quiet_gaps(hourly_sales: HourlySales, changes: Array, skipped_hours: Array) -> None:
    """Count the sale `changes`, and set `skipped_hours`: by Unix hour, the gaps' total length up to it."""
    counts = hourly_sales.counts
    bounds = hourly_sales.bounds
    have_gaps_changed = False
    for position in range(len(changes)):
        hour = _get_hour(changes[position].time)
        was_empty = counts[hour] == 0
        counts[hour] += 1 if changes[position].added else -1
        if was_empty or counts[hour] == 0:
            have_gaps_changed = True
            bounds[0] = min(bounds[0], hour)
            bounds[1] = max(bounds[1], hour)
    if have_gaps_changed:
        _fill_skipped_hours(counts, bounds[0], bounds[1], skipped_hours)


@jit_inline
def get_skipped_time(state: Record, time: int) -> int:
    """Return the milliseconds of quiet gaps before `time`. `state` is the popularity state."""
    return int64(state.skipped_hours[np.uint64(_get_hour(time))]) * HOUR


@jit_inline
def get_active_time(state: Record, time: int) -> int:
    """Return the active time of the Unix `time`, in milliseconds."""
    return time - get_skipped_time(state, time)


@jit_inline
def compute_age(state: Record, time: int) -> int:
    """Return the milliseconds of active time from the sale at `time` to `state.now`."""
    return get_active_time(state, state.now) - get_active_time(state, time)


@jit_inline
def find_time_at_age(state: Record, age: int) -> int:
    """Return a Unix time such that every earlier sale is more than `age` milliseconds of active time old."""
    time = int64(state.now - age)
    if age <= 0 or get_skipped_time(state, time) == get_skipped_time(state, state.now):
        return time
    active_time = get_active_time(state, state.now) - age
    low = 0
    high = _get_hour(state.now)
    while low < high:
        middle = (low + high) >> 1
        if middle - state.skipped_hours[middle] < active_time // HOUR:
            low = middle + 1
        else:
            high = middle
    return active_time + int64(state.skipped_hours[low]) * HOUR


@jit_inline
def _get_hour(time: int) -> int:
    return int64(min(np.uint64(max(time, 0)) // np.uint64(HOUR), np.uint64(HOUR_COUNT - 1)))


@jit_inline
def _fill_skipped_hours(counts: Array, first_hour: int, last_hour: int, skipped_hours: Array) -> None:
    """Shorten each gap to the smallest earlier spacing between hours with sales: 24 if times are dates."""
    min_spacing = _MIN_GAP_HOURS
    mean_spacing = float(_MIN_GAP_HOURS)
    previous_hour = -1
    skipped_count = 0
    for hour in range(first_hour, last_hour + 1):
        if counts[hour] and previous_hour >= 0:
            spacing = hour - previous_hour
            max_spacing = max(float(_MIN_GAP_HOURS), _MIN_GAP_SPACINGS * mean_spacing)
            if spacing > max_spacing:
                for gap_hour in range(previous_hour + min_spacing + 1, hour + 1):
                    skipped_count += 1
                    skipped_hours[gap_hour] = skipped_count
            min_spacing = min(min_spacing, spacing)
            mean_spacing += _SPACING_SMOOTHING * (min(spacing, max_spacing) - mean_spacing)
        if counts[hour]:
            previous_hour = hour
        skipped_hours[hour] = skipped_count
