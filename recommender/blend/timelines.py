"""Timelines: each user's and each item's sales (uncancelled purchases) in time order.

Every signal reads them only up to a cutoff time. So the model can train on a basket at any later time,
from exactly the sales that precede it, regardless of what has arrived since and in which order.
"""

from typing import NamedTuple

import numpy as np

from recommender.index.interactions import HASH_BITS as HASH_BITS
from recommender.index.interactions import SALE as SALE
from recommender.index.interactions import get_time as get_time
from recommender.index.interactions import make_sort_key
from recommender.native.arrays import Array, Record
from recommender.native.intrinsics import prefetch
from recommender.native.jit import int64, jit_inline, kernel
from recommender.structures.merge_sort import create_merge_sort
from recommender.structures.ragged_array import RaggedArray, append_entry, get_entries
from recommender.structures.vocabulary import IdStrings, Vocabulary, is_id_less

MIN_TIMELINE_TIME = -(2**47)  # earlier than every sale, and small enough in magnitude for a sort key
_MIN_BUCKET_SORT_LENGTH = 12
_PREFETCH_DISTANCE = 16  # changes


class Timelines(NamedTuple):
    """The same SALE records, grouped by user and by item."""

    by_user: RaggedArray  # `other_index` is the item. An alias of the index's sales.
    by_item: RaggedArray  # `other_index` is the user. Without the reorders.
    reorders: RaggedArray  # by item: the sales that `reorders.py` keeps out of `by_item`

    @classmethod
    def allocate(cls) -> Timelines:
        """Return timelines for no users and no items."""
        return cls(RaggedArray.empty(SALE), RaggedArray.empty(SALE), RaggedArray.empty(SALE))


def toggle_sales(item_timelines: RaggedArray, changes: Array, users: Vocabulary) -> RaggedArray:
    """Add each sale of `changes` that is absent from `item_timelines`, and remove each that is present.

    Return the timelines, which may have been reallocated.
    """
    item_timelines, changed_lists = item_timelines.reserve_entries(changes["item"])
    scratch = np.empty(len(changes), SALE)
    bucket_offsets = np.empty(len(changes), np.int32)
    _merge_changes(
        item_timelines, changed_lists, changes, users.hashes, users.id_strings, scratch, bucket_offsets
    )
    return item_timelines


@kernel
def _merge_changes(
    item_timelines: RaggedArray,
    changed_lists: Array,
    changes: Array,
    user_hashes: Array,
    user_id_strings: IdStrings,
    scratch: Array,
    bucket_offsets: Array,
) -> None:
    """Merge `changes` in, then remove equal pairs. Sales older than an item's oldest change do not move."""
    last_position = len(changes) - 1
    for position in range(len(changes)):
        prefetch(item_timelines.spans, changes[min(position + 2 * _PREFETCH_DISTANCE, last_position)].item)
        upcoming_span = item_timelines.spans[changes[min(position + _PREFETCH_DISTANCE, last_position)].item]
        prefetch(item_timelines.data, upcoming_span.start + upcoming_span.length)
        change = changes[position]
        sale = item_timelines.data[append_entry(item_timelines, int64(change.item))]
        sale.sort_key = make_sort_key(change.time, int64(user_hashes[change.user]))
        sale.other_index = change.user
    for position in range(len(changed_lists)):
        changed_list = changed_lists[position]  # Its `length` is the length before the changes.
        timeline = get_entries(item_timelines, int64(changed_list.key))
        if changed_list.added_count >= _MIN_BUCKET_SORT_LENGTH:
            _sort_into_buckets(timeline[changed_list.length :], scratch, bucket_offsets)
        length = _merge_sort_sales(timeline, int64(changed_list.length), scratch, user_id_strings)
        for read_index in range(length, len(timeline)):
            if length > 0 and not _is_sale_after(timeline[read_index], timeline[length - 1], user_id_strings):
                length -= 1
            else:
                timeline[length] = timeline[read_index]
                length += 1
        item_timelines.spans[changed_list.key].length = length


@jit_inline
def _sort_into_buckets(sales: Array, scratch: Array, bucket_offsets: Array) -> None:
    """Counting-sort `sales` into `len(sales)` equal time intervals, so that they are nearly sorted."""
    min_time = get_time(sales[0])
    max_time = min_time
    for position in range(len(sales)):
        scratch[position] = sales[position]
        bucket_offsets[position] = 0
        min_time = min(min_time, get_time(sales[position]))
        max_time = max(max_time, get_time(sales[position]))
    buckets_per_ms = (len(sales) - 1) / (max_time - min_time + 1)
    for position in range(len(sales)):
        bucket_offsets[np.uint64((get_time(scratch[position]) - min_time) * buckets_per_ms)] += 1
    offset = 0
    for bucket in range(len(sales)):
        bucket_size = bucket_offsets[bucket]
        bucket_offsets[bucket] = offset
        offset = offset + bucket_size
    for position in range(len(sales)):
        sale_bucket = np.uint64((get_time(scratch[position]) - min_time) * buckets_per_ms)
        sales[np.uint32(bucket_offsets[sale_bucket])] = scratch[position]
        bucket_offsets[sale_bucket] += 1


@jit_inline
def _is_sale_after(left: Record, right: Record, user_id_strings: IdStrings) -> bool:
    if left.sort_key == right.sort_key:
        return is_id_less(user_id_strings, int64(right.other_index), int64(left.other_index))
    return bool(left.sort_key > right.sort_key)


_merge_sort_sales = create_merge_sort(_is_sale_after)


@jit_inline
def count_sales_before(timeline: Array, time: int) -> int:
    """Return the number of sales of `timeline` strictly before `time`, in milliseconds."""
    sort_key = time << HASH_BITS
    low = 0
    high = len(timeline)
    if high == 0 or timeline[high - 1].sort_key < sort_key:
        return high
    while high - low > 1:
        middle = (low + high) >> 1
        is_below = timeline[middle - 1].sort_key < sort_key
        low, high = (middle, high) if is_below else (low, middle)
    return low
