"""Approximate top-k selection without sorting: bisect for a threshold by counting, which compiles to SIMD."""

from typing import NamedTuple

import numpy as np

from recommender.native.arrays import Array
from recommender.native.jit import int64, jit_function, jit_inline

# Both are differences of float32 bit patterns, in which 2**23 is a factor of 2.
_THRESHOLD_TOLERANCE = 2**18
_INITIAL_SEARCH_STEP = 2**25


class ApproximateTopK(NamedTuple):
    """Parallel arrays that are both the input and the output of `select_largest`."""

    indexes: Array
    values: Array  # non-negative float32; a zero is never selected
    value_bits: Array  # int32 view of `values`, which has the same order

    @classmethod
    def allocate(cls, capacity: int) -> ApproximateTopK:
        """Return zeroed arrays of `capacity` entries."""
        values = np.zeros(capacity, np.float32)
        return cls(np.zeros(capacity, np.uint32), values, values.view(np.int32))


@jit_function
def select_largest(selection: ApproximateTopK, count: int, target_count: int) -> int:
    """Move up to `target_count` of the largest of `count` entries to the front, and return their number.

    The entries keep their order. Among values within the tolerance of the threshold, the first are selected.
    """
    indexes, _, value_bits = selection
    # Values >= `high` are selected. Values in [`low`, `high`) compete for `remaining_count` entries.
    low = np.int32(1)
    high = np.int32(1)
    remaining_count = target_count
    for position in range(count):
        high = max(high, np.int32(value_bits[position] + 1))
    search_step = _INITIAL_SEARCH_STEP
    while count > target_count and remaining_count and high - low > _THRESHOLD_TOLERANCE:
        threshold = np.int32(max(high - search_step, (low + high) >> 1))
        passing_count = _count_at_least(value_bits, count, threshold)
        if passing_count >= target_count:
            low = threshold
        if passing_count <= target_count:
            high = threshold
            remaining_count = target_count - passing_count
            search_step = 2 * search_step

    # Both compaction passes always write, because a branch would be unpredictable.
    write_index = np.uint64(0)
    for position in range(count):
        bits = value_bits[position]
        indexes[write_index] = indexes[position]
        value_bits[write_index] = bits
        write_index = write_index + np.uint64(bits >= low)
    count = int64(write_index)
    write_index = np.uint64(0)
    for position in range(count):
        bits = value_bits[position]
        is_above_threshold = bits >= high
        is_selected_tie = (not is_above_threshold) & (remaining_count > 0)
        indexes[write_index] = indexes[position]
        value_bits[write_index] = bits
        remaining_count = remaining_count - is_selected_tie
        write_index = write_index + np.uint64(is_above_threshold | is_selected_tie)
    return int64(write_index)


@jit_inline
def _count_at_least(value_bits: Array, count: int, threshold: np.int32) -> int:
    passing_count = np.int32(0)
    for position in range(count):
        passing_count = np.int32(passing_count + np.int32(value_bits[position] >= threshold))
    return int64(passing_count)
