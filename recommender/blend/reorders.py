"""Separate reorders from the item timelines, so that signals count distinct buyers and not order lines.

A reorder is a sale at most REORDER_WINDOW after the same user's previous purchase of the item. That depends
only on earlier sales, so it is valid for every cutoff.
"""

import numpy as np

from recommender.blend.timelines import Timelines, count_sales_before, get_time, toggle_sales
from recommender.events import DAY, MAX_TIME, MIN_TIME
from recommender.index.index_arrays import SALE_CHANGE
from recommender.index.interactions import make_sort_key
from recommender.native.arrays import Array, ensure_capacity
from recommender.native.jit import int64, jit_inline, unchecked_kernel
from recommender.structures.ragged_array import RaggedArray, get_entries
from recommender.structures.vocabulary import Vocabulary

REORDER_WINDOW = 30 * DAY

_OUTPUT_CAPACITY = 2**12  # sales, initially


class ReorderFilter:
    """Distributes sale changes between `Timelines.by_item` and `Timelines.reorders`."""

    def __init__(self) -> None:
        self._first_change_times: Array = np.zeros(0, np.int64)  # scratch, by user; MAX_TIME between calls
        self._purchase_times: Array = np.zeros(0, np.int64)  # scratch, by item; MIN_TIME between calls

    def apply_changes(self, timelines: Timelines, changes: Array, users: Vocabulary) -> Timelines:
        """Return `timelines` with `changes`, which its `by_user` must already reflect."""
        self._first_change_times = ensure_capacity(self._first_change_times, len(users), MAX_TIME)
        self._purchase_times = ensure_capacity(self._purchase_times, len(timelines.by_item.spans), MIN_TIME)
        scratch = (self._first_change_times, self._purchase_times)
        moved_sales = np.empty(max(len(changes) // 2, _OUTPUT_CAPACITY), SALE_CHANGE)
        removed_count, moved_count = _find_moved_sales(
            timelines, changes, users.hashes, *scratch, moved_sales
        )
        if moved_count > len(moved_sales):
            moved_sales = np.empty(moved_count, SALE_CHANGE)
            _find_moved_sales(timelines, changes, users.hashes, *scratch, moved_sales)
        moved_sales = moved_sales[:moved_count]
        if removed_count > 1:  # `changes` may remove one sale several times.
            moved_sales = np.concatenate(
                [np.unique(moved_sales[:removed_count]), moved_sales[removed_count:]]
            )
        # Every change toggles `by_item`, and a moved sale toggles both timelines.
        by_item = toggle_sales(timelines.by_item, changes, users)
        if not moved_count:
            return timelines._replace(by_item=by_item)
        return timelines._replace(
            by_item=toggle_sales(by_item, moved_sales, users),
            reorders=toggle_sales(timelines.reorders, moved_sales, users),
        )


@unchecked_kernel
def _find_moved_sales(
    timelines: Timelines,
    changes: Array,
    user_hashes: Array,
    first_change_times: Array,
    purchase_times: Array,
    output: Array,
) -> tuple[int, int]:
    """Write the sales that enter or leave `timelines.reorders` to `output`, as far as they fit.

    Those that no longer exist come first, and may repeat. Return their count, and the total count.
    """
    count = int64(0)
    for position in range(len(changes)):
        change = changes[position]
        user = int64(change.user)
        item = int64(change.item)
        first_change_times[user] = min(first_change_times[user], change.time)
        if (
            not change.added
            and _contains_sale(timelines.reorders, item, user, change.time, int64(user_hashes[user]))
            and not _has_purchase(get_entries(timelines.by_user, user), item, change.time)
        ):
            count = _append_sale(output, count, user, item, change.time)
    removed_count = count
    for position in range(len(changes)):
        user = int64(changes[position].user)
        first_change_time = first_change_times[user]
        if first_change_time == MAX_TIME:
            continue
        first_change_times[user] = MAX_TIME
        timeline = get_entries(timelines.by_user, user)
        sales = timeline[count_sales_before(timeline, first_change_time - REORDER_WINDOW) :]
        for index in range(len(sales)):
            item = int64(sales[index].other_index)
            time = get_time(sales[index])
            is_reorder = time - purchase_times[item] <= REORDER_WINDOW
            purchase_times[item] = time
            if time >= first_change_time and is_reorder != _contains_sale(
                timelines.reorders, item, user, time, int64(user_hashes[user])
            ):
                count = _append_sale(output, count, user, item, time)
        for index in range(len(sales)):
            purchase_times[sales[index].other_index] = MIN_TIME
    return removed_count, count


@jit_inline
def _contains_sale(item_timelines: RaggedArray, item: int, user: int, time: int, user_hash: int) -> bool:
    """Return True if the timeline of `item` has a sale to `user` at `time`."""
    sales = get_entries(item_timelines, item)
    sort_key = make_sort_key(time, user_hash)
    low = 0
    high = len(sales)
    if high == 0 or sales[high - 1].sort_key < sort_key:
        return False
    while low < high:
        middle = (low + high) >> 1
        if sales[middle].sort_key < sort_key:
            low = middle + 1
        else:
            high = middle
    while low < len(sales) and sales[low].sort_key == sort_key:
        if sales[low].other_index == user:
            return True
        low += 1
    return False


@jit_inline
def _has_purchase(user_timeline: Array, item: int, time: int) -> bool:
    position = count_sales_before(user_timeline, time)
    while position < len(user_timeline) and get_time(user_timeline[position]) == time:
        if user_timeline[position].other_index == item:
            return True
        position += 1
    return False


@jit_inline
def _append_sale(output: Array, count: int, user: int, item: int, time: int) -> int:
    """Write a sale to `output[count]` if it fits, and return `count + 1`."""
    if count < len(output):
        output[count].user = user
        output[count].item = item
        output[count].time = time
        output[count].added = False  # `toggle_sales` ignores it.
    return count + 1
