"""Padding of short lists with trending items, ordered by decayed sales, then newest launch, then id."""

import math
from typing import NamedTuple

import numpy as np

from recommender.index.index_arrays import IndexArrays
from recommender.index.item_statistics import compute_decayed_sales, compute_trend
from recommender.native.arrays import Array
from recommender.native.jit import int64, jit_inline
from recommender.ranking.list_builder import ListBuilder
from recommender.structures.top_k import TopK, get_score_threshold, insert_candidate

_EXTRA_CACHED_ITEMS = 100  # beyond the list length, to replace the items that a user's list excludes
_CACHE_STATE = np.dtype([("revision", "i8"), ("stream_time", "i8"), ("size", "i8")])


class TrendingCache(NamedTuple):
    """The top trending items, computed at most once for each index revision and stream time."""

    global_top: TopK
    user_top: TopK  # scratch buffer for a user whose list excludes most of `global_top`
    state: Array  # one _CACHE_STATE record: the cache key, and the entry count of `global_top`

    @classmethod
    def allocate(cls, top: int) -> TrendingCache:
        """Return an empty cache for lists of `top` items."""
        state = np.zeros(1, _CACHE_STATE)
        state["revision"] = -1
        return cls(TopK.allocate(top + _EXTRA_CACHED_ITEMS), TopK.allocate(top), state)


@jit_inline
def pad_with_trending(
    arrays: IndexArrays, builder: ListBuilder, cache: TrendingCache, size: int, stream_time: int
) -> int:
    """Append trending items to the `size` entries of `builder.top_items`, and return its new size.

    Items in `builder.exclusion_mask` are skipped. `stream_time` is the index's, in Unix milliseconds.
    """
    state = cache.state[0]
    top = len(builder.top_items.indexes)
    if state.revision != arrays.counters[0].revision or state.stream_time != stream_time:
        state.size = _rank_items(arrays, builder, cache.global_top, builder.exclusion_mask[:0])
        state.revision = arrays.counters[0].revision
        state.stream_time = stream_time
    padded_size = _append_allowed_items(builder, cache.global_top, state.size, size)
    if padded_size < top and state.size == len(cache.global_top.indexes):
        # Most cached items are excluded for this user, so rank all items again with the mask applied.
        user_top_size = _rank_items(arrays, builder, cache.user_top, builder.exclusion_mask[:])
        padded_size = _append_allowed_items(builder, cache.user_top, user_top_size, size)
    return padded_size


@jit_inline
def _rank_items(arrays: IndexArrays, builder: ListBuilder, top_k: TopK, exclusion_mask: Array) -> int:
    """Fill `top_k` with the top trending items and return its size. An empty mask excludes nothing."""
    trend_time = arrays.counters[0].trend_time
    size = int64(0)
    threshold = -math.inf
    for item_index in range(len(arrays.items)):
        item = arrays.items[item_index]
        trend = compute_trend(item, trend_time)
        if trend >= threshold and item.eligible and not (len(exclusion_mask) and exclusion_mask[item_index]):
            size = insert_candidate(top_k, size, item_index, trend, item.launch_time, builder.id_strings)
            threshold = get_score_threshold(top_k, size)
    for rank in range(size):  # Replace the sort keys with the scores that lists report.
        top_k.scores[rank] = compute_decayed_sales(arrays.items[top_k.indexes[rank]], trend_time)
    return size


@jit_inline
def _append_allowed_items(builder: ListBuilder, source: TopK, source_size: int, size: int) -> int:
    """Append the items of `source` that are not excluded until the list is full, and return its new size."""
    top_items = builder.top_items
    for rank in range(source_size):
        if size == len(top_items.indexes):
            break
        item = source.indexes[rank]
        if not builder.exclusion_mask[item]:
            top_items.indexes[size] = item
            top_items.scores[size] = source.scores[rank]
            size += 1
    return size
