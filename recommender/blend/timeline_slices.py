"""Slice and search many timelines as one batch.

In a large index, each access to a timeline is a cache miss. Interleaving the searches overlaps the misses.
"""

from typing import NamedTuple

import numpy as np

from recommender.blend.timelines import HASH_BITS
from recommender.native.arrays import Array, Record
from recommender.native.intrinsics import prefetch
from recommender.native.jit import int64, jit_function, jit_inline
from recommender.structures.ragged_array import RaggedArray

PREFETCH_DISTANCE = 6  # slices
_MAX_CACHED_TABLE_BYTES = 2**17  # A table up to this size stays in the CPU cache without prefetching.


class TimelineSlices(NamedTuple):
    """Parallel arrays by slice. `starts`, `lower_bounds` and `ends` are offsets into the timelines' data."""

    keys: Array  # the user or item whose timeline is sliced
    search_keys: Array  # the sort key that `find_lower_bounds` searches for
    starts: Array
    lower_bounds: Array
    ends: Array
    remaining_lengths: Array  # scratch: how many entries from the lower bound may be below the search key
    active_slices: Array  # scratch: the indexes of the slices whose search is unfinished

    @classmethod
    def allocate(cls, capacity: int) -> TimelineSlices:
        """Return arrays for `capacity` slices, padded so that prefetching can read past the last."""
        length = capacity + PREFETCH_DISTANCE
        return cls(
            keys=np.zeros(length, np.uint32),
            search_keys=np.zeros(length, np.int64),
            starts=np.zeros(length, np.int64),
            lower_bounds=np.zeros(length, np.int64),
            ends=np.zeros(length, np.int64),
            remaining_lengths=np.zeros(length, np.int64),
            active_slices=np.zeros(length, np.uint32),
        )


@jit_inline
def slice_whole_timelines(timelines: RaggedArray, slices: TimelineSlices, slice_count: int) -> None:
    """Set each of the first `slice_count` `slices` to the whole timeline of its key."""
    for slice_index in range(slice_count):
        span = timelines.spans[slices.keys[slice_index]]
        start = span.start
        end = start + span.length
        slices.starts[slice_index] = start
        slices.ends[slice_index] = end
        prefetch(timelines.data, slices.ends[slice_index] - 1)


@jit_function
def slice_until_now(timelines: RaggedArray, state: Record, slices: TimelineSlices, slice_count: int) -> None:
    """Set each of the first `slice_count` `slices` to its key's sales at or before `state.now`."""
    slice_whole_timelines(timelines, slices, slice_count)
    if state.now < state.last_sale:
        for slice_index in range(slice_count):
            slices.search_keys[slice_index] = (state.now + 1) << HASH_BITS
        find_lower_bounds(timelines.data, slices, slice_count)
        for slice_index in range(slice_count):
            slices.ends[slice_index] = slices.lower_bounds[slice_index]


@jit_function
def find_lower_bounds(sales: Array, slices: TimelineSlices, slice_count: int) -> None:
    """Set each slice's lower bound to the offset of its first entry of `sales` not below its search key.

    The binary searches are branchless: each `_mask` variable is -1 for true and 0 for false.
    """
    lower_bounds = slices.lower_bounds
    remaining_lengths = slices.remaining_lengths
    active_slices = slices.active_slices
    active_count = np.uint64(0)
    for slice_index in range(slice_count):
        start = slices.starts[slice_index]
        end = slices.ends[slice_index]
        all_below_mask = (
            -int64(sales[np.uint64(max(end - 1, 0))].sort_key < slices.search_keys[slice_index])
            if end > start
            else -1
        )
        lower_bounds[slice_index] = start + ((end - start) & all_below_mask)
        remaining_lengths[slice_index] = end - start - 1
        active_slices[active_count] = slice_index
        active_count += np.uint64(((end - start - 1) & ~all_below_mask) > 0)
        prefetch(sales, (start + end - 1) >> 1)
    while active_count:
        round_size = int64(active_count)
        active_count = np.uint64(0)
        for position in range(round_size):
            active_slice = active_slices[position]
            low = lower_bounds[active_slice]
            length = remaining_lengths[active_slice]
            half = length >> 1
            below_mask = (sales[np.uint64(low + half)].sort_key - slices.search_keys[active_slice]) >> 63
            lower_bounds[active_slice] = low + ((half + 1) & below_mask)
            length = (length + below_mask) >> 1
            remaining_lengths[active_slice] = length
            active_slices[active_count] = active_slice
            active_count += np.uint64(length > 0)
            prefetch(sales, lower_bounds[active_slice] + (length >> 1))


@jit_inline
def prefetch_upcoming_slice(sales: Array, slices: TimelineSlices, slice_index: int) -> int:
    """Prefetch the start, middle and end of the slice PREFETCH_DISTANCE after `slice_index`.

    Return its start, so that the caller's loop over the current slice can prefetch the rest.
    """
    start = slices.starts[slice_index + PREFETCH_DISTANCE]
    end = slices.ends[slice_index + PREFETCH_DISTANCE]
    prefetch(sales, start)
    prefetch(sales, (start + end) >> 1)
    prefetch(sales, end - 1)
    return int64(start)


@jit_inline
def prefetch_referenced_rows(
    sales: Array, slices: TimelineSlices, slice_count: int, max_length: int, table: Array
) -> None:
    """Prefetch the rows of `table` that the last `max_length` sales of each slice refer to.

    The cache misses overlap in this short loop; in the caller's longer loop they would be serial.
    """
    for slice_index in range(slice_count if table.nbytes > _MAX_CACHED_TABLE_BYTES else 0):
        prefetch_upcoming_slice(sales, slices, slice_index)
        end = slices.ends[slice_index]
        latest_sales = sales[max(slices.starts[slice_index], end - max_length) : end]
        for position in range(len(latest_sales)):
            prefetch(table, latest_sales[position].other_index)
