"""Popularity rankings as of a cutoff time, and the time scale and resolution that derive from them.

An item's sales rate is k divided by the age of its k-th latest sale, so it needs no fixed time window.
Reorders are not counted, and ages are in active time.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from recommender.blend.active_time import HOUR_COUNT, compute_age, find_time_at_age
from recommender.blend.item_blocks import (
    ITEMS_PER_BLOCK,
    LATEST,
    NOT_OFFERED,
    RANKING_SALE_COUNTS,
    ItemBlocks,
    update_block_summary,
)
from recommender.blend.timelines import MIN_TIMELINE_TIME, Timelines, count_sales_before, get_time
from recommender.events import MAX_TIME, SECOND
from recommender.index.index_arrays import is_eligible_at
from recommender.index.time_groups import TimeGroups, find_time_group
from recommender.native.arrays import Array, Record, ensure_capacity
from recommender.native.jit import int64, jit_function, jit_inline, jit_view, unchecked_kernel
from recommender.structures.ragged_array import get_entries
from recommender.structures.top_k import TopK, get_score_threshold, insert_candidate
from recommender.structures.vocabulary import IdStrings

Real = Any  # an integer, float32 or float64

# Ranking indexes after LATEST. The first three score by log sales rate, over windows of RANKING_SALE_COUNTS.
RISING = 1
FAST = 2
STEADY = 3
UNSOLD = 4  # recent launches without a sale, newest first
FAST_SALE_COUNT = RANKING_SALE_COUNTS[FAST]
_RANKING_CAPACITIES = (32, 160, 160, 160, 32)

_TIME_SCALE_ITEM_COUNT = 50  # `time_scale` is a geometric mean over this many top items of FAST.
_MAX_STEPS_PER_TIME_SCALE = 64  # bounds `time_resolution` from below
_LOG_RATE_TOLERANCE = 1e-9
_MAX_AGE = 2.0**50  # milliseconds; exceeds the age of every sale

# Times and durations are in milliseconds.
_STATE_DTYPE = np.dtype(
    [
        ("first_sale", "i8"),  # time of the shop's first sale
        ("now", "i8"),  # time of the last sale before the cutoff; all ages are relative to it
        ("last_sale", "i8"),  # time of the last sale, even if it is after the cutoff
        ("time_scale", "f8"),  # the time that a popular item takes for FAST_SALE_COUNT sales
        ("time_resolution", "f8"),  # added to ages, so that smaller differences have little effect
        ("total_rate", "f8"),  # sales per millisecond of all offered items
        ("item_count", "i8"),
        ("skipped_hours", "i4", (HOUR_COUNT,)),  # See `update_quiet_gaps`. Only written pages use memory.
    ]
)


class PopularityRankings(NamedTuple):
    """The five rankings, and the state from which `update_popularity` updates them incrementally."""

    state: Array  # one record of _STATE_DTYPE
    top_items: TopK  # one row per ranking
    lengths: Array  # by ranking
    previous_items: Array  # scratch: one ranking's items before its update
    is_previous_item: Array  # scratch, by item: it is in `previous_items`
    blocks: ItemBlocks
    new_for_ms: int  # the maximum age of a recent launch

    @classmethod
    def allocate(cls, new_for_ms: int) -> PopularityRankings:
        """Return empty rankings, in which a launch is recent for `new_for_ms` milliseconds."""
        ranking_count = len(_RANKING_CAPACITIES)
        capacity = max(_RANKING_CAPACITIES)
        return cls(
            state=np.zeros(1, _STATE_DTYPE),
            top_items=TopK(*(np.tile(array, (ranking_count, 1)) for array in TopK.allocate(capacity))),
            lengths=np.zeros(ranking_count, np.int64),
            previous_items=np.zeros(capacity, np.int64),
            is_previous_item=np.zeros(0, bool),
            blocks=ItemBlocks.allocate(),
            new_for_ms=new_for_ms,
        )

    def ensure_item_capacity(self, item_count: int) -> PopularityRankings:
        """Record `item_count` as the number of items, and return these rankings with capacity for them."""
        self.state["item_count"] = item_count
        return self._replace(
            blocks=self.blocks.ensure_item_capacity(item_count),
            is_previous_item=ensure_capacity(self.is_previous_item, item_count),
        )


@unchecked_kernel
def update_popularity(
    time_groups: TimeGroups,
    items: Array,
    timelines: Timelines,
    popularity: PopularityRankings,
    id_strings: IdStrings,
    cutoff_time: int,
    stream_time: int,
) -> None:
    """Update `popularity` from the sales before `cutoff_time`, for the items offered at `stream_time`."""
    state = popularity.state[0]
    blocks = popularity.blocks
    first_sale = MAX_TIME
    last_sale = MIN_TIMELINE_TIME
    for block in range(_get_block_count(state)):
        if blocks.summaries[block].is_dirty:
            update_block_summary(blocks, items, timelines, block, _get_block_end(state, block))
        first_sale = min(first_sale, blocks.summaries[block].first_sale_time)
        last_sale = max(last_sale, blocks.max_window_starts[block, LATEST])
    state.first_sale = first_sale
    state.last_sale = last_sale
    _update_ranking(timelines, popularity, id_strings, int64(LATEST), cutoff_time)
    _update_now_and_resolution(items, popularity)
    sale_count = _update_item_flags(
        time_groups, items, timelines, popularity, id_strings, cutoff_time, stream_time
    )
    for ranking_index in range(RISING, UNSOLD):
        _update_ranking(timelines, popularity, id_strings, ranking_index, cutoff_time)

    log_rates = popularity.top_items.scores[FAST]
    ranked_count = popularity.lengths[FAST]
    sample_size = min(ranked_count, _TIME_SCALE_ITEM_COUNT)
    log_time_scale = 0.0
    ranked_rate = 0.0
    for rank in range(sample_size):
        log_time_scale += (math.log(FAST_SALE_COUNT) - log_rates[rank]) / sample_size
    for rank in range(ranked_count):
        ranked_rate += math.exp(log_rates[rank])
    state.time_scale = math.exp(log_time_scale)
    shop_age = compute_age(state, state.first_sale)
    state.total_rate = max(sale_count / (shop_age + state.time_resolution), ranked_rate)
    state.time_resolution = max(state.time_resolution, state.time_scale / _MAX_STEPS_PER_TIME_SCALE)


@jit_inline
def count_sales_until_now(state: Record, timeline: Array) -> int:
    """Return the number of sales of `timeline` at or before `state.now`."""
    return len(timeline) if state.now >= state.last_sale else count_sales_before(timeline, state.now + 1)


@jit_inline
def is_recent_launch(popularity: PopularityRankings, item_record: Record, stream_time: int) -> bool:
    """Return True if `item_record` was launched less than `new_for_ms` before `stream_time`."""
    return bool(stream_time - item_record.launch_time < popularity.new_for_ms)


@jit_inline
def compute_sales_rate(state: Record, timeline: Array, sale_count: int, window_size: int) -> Real:
    """Return sales per millisecond over the last `window_size` of the first `sale_count` of `timeline`."""
    return compute_rate_from_age(
        compute_age(state, get_time(timeline[max(sale_count - window_size, 0)])),
        sale_count,
        window_size,
        compute_age(state, state.first_sale),
        state.time_resolution,
    )


@jit_inline
def compute_rate_from_age(
    window_age: Real, sale_count: Real, window_size: Real, shop_age: Real, time_resolution: Real
) -> Real:
    """Return the sales per millisecond of a window of `window_size` sales that began `window_age` ms ago.

    If `sale_count` is less than `window_size`, the age is interpolated towards `shop_age`.
    """
    window_count = min(sale_count, window_size)
    missing_share = (window_size - window_count) / window_size
    age = window_age + missing_share * missing_share * (shop_age - window_age)
    return window_count / (age + time_resolution)


@jit_function
def _update_ranking(
    timelines: Timelines,
    popularity: PopularityRankings,
    id_strings: IdStrings,
    ranking_index: int,
    cutoff_time: int,
) -> None:
    """Rebuild one ranking. Its previous items go first, to set a threshold that prunes most blocks."""
    state = popularity.state[0]
    blocks = popularity.blocks
    previous_count = popularity.lengths[ranking_index]
    size = int64(0)
    top_k = _get_ranking(popularity, ranking_index)
    for rank in range(previous_count):
        popularity.previous_items[rank] = top_k.indexes[rank]
    for rank in range(previous_count):
        previous_item = popularity.previous_items[rank]
        popularity.is_previous_item[previous_item] = True
        size = _insert_item(
            timelines, popularity, id_strings, ranking_index, top_k, size, previous_item, cutoff_time
        )
    min_start = _compute_min_window_start(state, ranking_index, get_score_threshold(top_k, size))
    for block in range(_get_block_count(state)):
        if blocks.max_window_starts[block, ranking_index] >= min_start:
            for item in range(block * ITEMS_PER_BLOCK, _get_block_end(state, block)):
                may_qualify = blocks.window_starts[item, ranking_index] >= min_start
                if may_qualify and not popularity.is_previous_item[item]:
                    size = _insert_item(
                        timelines, popularity, id_strings, ranking_index, top_k, size, item, cutoff_time
                    )
            min_start = _compute_min_window_start(state, ranking_index, get_score_threshold(top_k, size))
    for rank in range(previous_count):
        popularity.is_previous_item[popularity.previous_items[rank]] = False
    popularity.lengths[ranking_index] = size


@jit_inline
def _insert_item(
    timelines: Timelines,
    popularity: PopularityRankings,
    id_strings: IdStrings,
    ranking_index: int,
    top_k: TopK,
    size: int,
    item: int,
    cutoff_time: int,
) -> int:
    """Score `item`, insert it into `top_k` if it qualifies, and return the new `size`."""
    if ranking_index != LATEST and popularity.blocks.item_state[item].flags & NOT_OFFERED:
        return size
    timeline = get_entries(timelines.by_item, item)
    if popularity.blocks.window_starts[item, LATEST] < cutoff_time:
        sale_count = len(timeline)
    else:
        sale_count = count_sales_before(timeline, cutoff_time)
    if sale_count == 0:
        return size
    if ranking_index == LATEST:
        score = float(get_time(timeline[sale_count - 1]))
        reorders = get_entries(timelines.reorders, item)
        reorder_count = count_sales_before(reorders, cutoff_time)
        if reorder_count:
            score = max(score, float(get_time(reorders[reorder_count - 1])))
    else:
        window_size = RANKING_SALE_COUNTS[ranking_index]
        score = math.log(compute_sales_rate(popularity.state[0], timeline, sale_count, window_size))
    if score >= get_score_threshold(top_k, size):
        return insert_candidate(top_k, size, item, score, int64(0), id_strings)
    return size


@jit_inline
def _compute_min_window_start(state: Record, ranking_index: int, score_threshold: float) -> int:
    """Return a time such that an item whose window starts before it cannot reach `score_threshold`."""
    if ranking_index == LATEST:
        min_start = score_threshold
    else:
        max_age = RANKING_SALE_COUNTS[ranking_index] * math.exp(_LOG_RATE_TOLERANCE - score_threshold)
        min_start = find_time_at_age(state, int64(min(max_age - state.time_resolution + 1, _MAX_AGE)))
    return int64(max(min_start - 1, MIN_TIMELINE_TIME + 1))


@jit_inline
def _update_now_and_resolution(items: Array, popularity: PopularityRankings) -> None:
    """Set `now` and `time_resolution` from LATEST. If timestamps are dates, the resolution is one day."""
    state = popularity.state[0]
    latest_items = popularity.top_items.indexes[LATEST]
    last_sale_times = popularity.top_items.scores[LATEST]
    common_divisor = 0
    state.now = int64(last_sale_times[0]) if popularity.lengths[LATEST] else MIN_TIMELINE_TIME
    for rank in range(popularity.lengths[LATEST]):
        common_divisor = math.gcd(common_divisor, state.now - int64(last_sale_times[rank]))
        common_divisor = math.gcd(common_divisor, state.now - items[latest_items[rank]].first_sale_time)
    state.time_resolution = max(common_divisor, SECOND)


@jit_inline
def _update_item_flags(
    time_groups: TimeGroups,
    items: Array,
    timelines: Timelines,
    popularity: PopularityRankings,
    id_strings: IdStrings,
    cutoff_time: int,
    stream_time: int,
) -> int:
    """Update each item's `flags`, rebuild UNSOLD, and return the number of sales of offered items.

    Only blocks with a changed or recently launched item are visited: the others' flags are constant.
    """
    state = popularity.state[0]
    boundaries = time_groups.launch_boundaries
    top_unsold = _get_ranking(popularity, int64(UNSOLD))
    last_boundary = boundaries[len(boundaries) - 1] if len(boundaries) else 0
    launch_cutoff = min(state.now - last_boundary, stream_time - popularity.new_for_ms)
    unsold_count = int64(0)
    sale_count = int64(0)
    for block in range(_get_block_count(state)):
        summary = popularity.blocks.summaries[block]
        if summary.needs_flag_update or summary.max_launch_time > launch_cutoff:
            summary.needs_flag_update = summary.max_launch_time > launch_cutoff
            summary.sale_count = 0
            for item in range(block * ITEMS_PER_BLOCK, _get_block_end(state, block)):
                record = items[item]
                group, _ = find_time_group(boundaries, record.launch_time, state.now)
                is_offered = is_eligible_at(record, record.launch_time, stream_time)
                popularity.blocks.item_state[item].flags = group if is_offered else group | NOT_OFFERED
                summary.sale_count += timelines.by_item.spans[item].length if is_offered else 0
                is_unsold = record.first_sale_time >= cutoff_time
                if is_offered and is_unsold and is_recent_launch(popularity, record, stream_time):
                    unsold_count = insert_candidate(
                        top_unsold, unsold_count, item, 0.0, record.launch_time, id_strings
                    )
        sale_count += summary.sale_count
    popularity.lengths[UNSOLD] = unsold_count
    return sale_count


@jit_inline
def _get_block_count(state: Record) -> int:
    return int64((state.item_count + ITEMS_PER_BLOCK - 1) // ITEMS_PER_BLOCK)


@jit_inline
def _get_block_end(state: Record, block: int) -> int:
    return int64(min((block + 1) * ITEMS_PER_BLOCK, state.item_count))


@jit_view
def _get_ranking(popularity: PopularityRankings, ranking_index: int) -> TopK:
    indexes, scores, tie_breaks = popularity.top_items
    capacity = _RANKING_CAPACITIES[ranking_index]
    return TopK(
        indexes[ranking_index, :capacity],
        scores[ranking_index, :capacity],
        tie_breaks[ranking_index, :capacity],
    )
