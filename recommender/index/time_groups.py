"""Time groups, which bucket purchases and launches by age, and the rating table. Group 0 is the oldest."""

from typing import NamedTuple

import numpy as np

from recommender.events import DAY, MAX_TIME
from recommender.native.arrays import Array
from recommender.native.jit import jit_inline
from recommender.settings import RATING_DECIMALS, Settings


class TimeGroups(NamedTuple):
    """The group boundaries and ratings of `Settings`, in the form that kernels use."""

    purchase_boundaries: Array  # ascending ages in milliseconds
    launch_boundaries: Array  # ascending ages in milliseconds
    # By launch group and purchase group. The floats are integer-valued, so that sums are exact in any order.
    rating_table: Array
    rating_unit: float  # A rating is a value of `rating_table` times this.

    @classmethod
    def from_settings(cls, settings: Settings) -> TimeGroups:
        """Return the groups for `settings`. The ranker `pure` has a single group, rated 1."""
        if settings.ranker == "pure":
            return cls(_convert_to_milliseconds(()), _convert_to_milliseconds(()), np.ones((1, 1)), 1.0)
        scale = 10**RATING_DECIMALS
        integer_table = np.rint(np.array(settings.table) * scale).astype(np.int64)
        divisor = int(np.gcd.reduce(integer_table, axis=None))
        return cls(
            purchase_boundaries=_convert_to_milliseconds(settings.purchase_boundaries),
            launch_boundaries=_convert_to_milliseconds(settings.launch_boundaries),
            rating_table=integer_table / divisor,
            rating_unit=divisor / scale,
        )


def _convert_to_milliseconds(ages_in_days: tuple[float, ...]) -> Array:
    return np.array([max(1, round(days * DAY)) for days in ages_in_days], np.int64)


@jit_inline
def find_time_group(boundaries: Array, time: int, stream_time: int) -> tuple[int, int]:
    """Return the group at `stream_time` of an event at `time`, and when it leaves that group, or MAX_TIME."""
    for index in range(len(boundaries)):
        if stream_time < time + boundaries[index]:
            return len(boundaries) - index, time + boundaries[index]
    return 0, MAX_TIME
