"""Incremental sale statistics of each item: first and last sale times, and an exponentially decayed count.

Times are Unix milliseconds. A sale after the trend time counts as 1, and starts to decay once it is reached.
The count is capped at the number of distinct buyers before it decays further, which limits repeated orders.
"""

import math

from recommender.events import DAY, MAX_TIME, MIN_TIME
from recommender.index.index_arrays import IndexArrays
from recommender.index.interactions import get_time
from recommender.native.arrays import Array, Record
from recommender.native.jit import gil_kernel, int64, jit_inline
from recommender.structures.ragged_array import get_entries
from recommender.structures.timer_tree import set_due_now

TREND_DECAY = 7.0 * DAY  # A sale's weight is exp(-age / TREND_DECAY).


@jit_inline
def add_sale(arrays: IndexArrays, item: int, time: int) -> None:
    """Add a sale at `time` to the statistics of `item`."""
    _count_sale(arrays.items[item], time, arrays.counters[0].trend_time)
    _record_item_change(arrays, item)


@jit_inline
def remove_sale(arrays: IndexArrays, item: int, time: int) -> None:
    """Remove a sale at `time` from the statistics of `item`, or queue the item for `recount_items`."""
    item_record = arrays.items[item]
    _subtract_sale(arrays, item, time)
    if time == item_record.first_sale_time or time == item_record.last_sale_time:
        _request_recount(arrays, item)
    _record_item_change(arrays, item)


@jit_inline
def reclassify_sale(arrays: IndexArrays, item: int, time: int, trend_time: int) -> None:
    """Move a sale of `item` at `time` from the future count to the decayed count, or back.

    `time` lies between the previous trend time, in `arrays.counters`, and the new `trend_time`.
    """
    _subtract_sale(arrays, item, time)
    _count_sale(arrays.items[item], time, trend_time)
    _record_item_change(arrays, item)


@jit_inline
def recount_items(arrays: IndexArrays) -> None:
    """Recompute the statistics of the items that lost a sale which could not be subtracted.

    Each buyer's sales are read once, however many of these items they bought.
    """
    counters = arrays.counters[0]
    items = arrays.items_to_recount[: counters.recount_item_count]
    for index in range(len(items)):
        item_record = arrays.items[items[index]]
        item_record.first_sale_time = MAX_TIME
        item_record.last_sale_time = MIN_TIME
        item_record.decayed_at = MIN_TIME
        item_record.decayed_count = 0.0
        item_record.future_sale_count = 0
        item_record.needs_recount = False
        arrays.item_marks[items[index]] = 1
    for index in range(len(items)):
        buyers = get_entries(arrays.buyers, int64(items[index]))
        for position in range(len(buyers)):
            _recount_buyer(arrays, int64(buyers[position].user))
    for index in range(len(items)):
        buyers = get_entries(arrays.buyers, int64(items[index]))
        arrays.item_marks[items[index]] = 0
        for position in range(len(buyers)):
            arrays.users[buyers[position].user].recounted = False
    counters.recount_item_count = 0


@jit_inline
def update_trend(item_record: Record) -> None:
    """Set `trend` to the log of the past sales decayed to time 0, which is independent of the trend time."""
    past_sales = min(item_record.decayed_count, item_record.buyer_count)
    if past_sales > 0:
        item_record.trend = math.log(past_sales) + item_record.decayed_at / TREND_DECAY
    else:
        item_record.trend = -math.inf


@jit_inline
def compute_decayed_sales(item_record: Record, trend_time: int) -> float:
    """Return the item's past sales decayed to `trend_time`, plus its future sales."""
    past_sales = min(item_record.decayed_count, item_record.buyer_count)
    if past_sales:
        past_sales *= math.exp((item_record.decayed_at - trend_time) / TREND_DECAY)
    return float(min(item_record.future_sale_count + past_sales, item_record.buyer_count))


@gil_kernel
def fill_decayed_sales(items: Array, trend_time: int, decayed_sales: Array, trends: Array) -> None:
    """Fill `decayed_sales` and `trends` at `trend_time`, from as many ITEM records of `items`."""
    for item in range(len(trends)):
        decayed_sales[item] = compute_decayed_sales(items[item], trend_time)
        trends[item] = compute_trend(items[item], trend_time)


@jit_inline
def compute_trend(item_record: Record, trend_time: int) -> float:
    """Return the item's `trend` at `trend_time`, with its future sales included."""
    if item_record.future_sale_count:
        return math.log(compute_decayed_sales(item_record, trend_time)) + trend_time / TREND_DECAY
    return float(item_record.trend)


@jit_inline
def _recount_buyer(arrays: IndexArrays, user: int) -> None:
    """Count the sales of marked items to `user`, unless this recount already has."""
    if not arrays.users[user].recounted:
        arrays.users[user].recounted = True
        sales = get_entries(arrays.interactions.sales, user)
        for index in range(len(sales)):
            item = sales[index].other_index
            if arrays.item_marks[item]:
                _count_sale(arrays.items[item], get_time(sales[index]), arrays.counters[0].trend_time)


@jit_inline
def _count_sale(item_record: Record, time: int, trend_time: int) -> None:
    item_record.first_sale_time = min(item_record.first_sale_time, time)
    item_record.last_sale_time = max(item_record.last_sale_time, time)
    if time > trend_time:
        item_record.future_sale_count += 1
        return
    weight = math.exp(-abs(time - item_record.decayed_at) / TREND_DECAY)
    if time > item_record.decayed_at:
        item_record.decayed_count = item_record.decayed_count * weight + 1
    else:
        item_record.decayed_count = item_record.decayed_count + weight
    item_record.decayed_at = max(item_record.decayed_at, time)


@jit_inline
def _subtract_sale(arrays: IndexArrays, item: int, time: int) -> None:
    item_record = arrays.items[item]
    if time > arrays.counters[0].trend_time:
        item_record.future_sale_count -= 1
    elif time < item_record.decayed_at:
        item_record.decayed_count -= math.exp((time - item_record.decayed_at) / TREND_DECAY)
    else:  # This sale may define `decayed_at`.
        _request_recount(arrays, item)


@jit_inline
def _request_recount(arrays: IndexArrays, item: int) -> None:
    if not arrays.items[item].needs_recount:
        arrays.items[item].needs_recount = True
        arrays.items_to_recount[arrays.counters[0].recount_item_count] = item
        arrays.counters[0].recount_item_count += 1


@jit_inline
def _record_item_change(arrays: IndexArrays, item: int) -> None:
    set_due_now(arrays.item_timers, item)
    arrays.counters[0].revision += 1
