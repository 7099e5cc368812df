"""Kernels that update rows, norms and buyer lists to match the interactions and the stream time."""

from recommender.events import MAX_TIME
from recommender.index.index_arrays import ROW_ENTRY, IndexArrays, get_rating, is_eligible_at
from recommender.index.interactions import get_time
from recommender.index.item_statistics import reclassify_sale, recount_items, update_trend
from recommender.index.time_groups import find_time_group
from recommender.index.trend_time import prepare_trend_time
from recommender.native.arrays import Array, Record
from recommender.native.intrinsics import prefetch
from recommender.native.jit import int64, jit_inline, kernel
from recommender.structures.merge_sort import create_merge_sort
from recommender.structures.ragged_array import append_entry, get_entries, resize_list
from recommender.structures.timer_tree import TimerTree, has_due_keys, pop_due_keys, set_due_by, set_due_now

_BUYER_POSITION_MODULUS = 1 << (8 * ROW_ENTRY["buyer_position"].itemsize)
_NOT_OWNED = -1  # the purchase group of an unmarked item

_PREFETCH_DISTANCE = 4  # loop iterations
_SALES_PER_CACHE_LINE = 5
_MAX_PREFETCHED_SALES = 24


@kernel
def update_due_ratings(arrays: IndexArrays, stream_time: int) -> None:
    """Re-rate only the users and items that changed, or that crossed a group boundary by `stream_time`."""
    user_timers = arrays.user_timers
    item_timers = arrays.item_timers
    trend_time = prepare_trend_time(arrays, stream_time)
    while has_due_keys(user_timers, stream_time):
        users = user_timers.due_keys[: pop_due_keys(user_timers, stream_time)]
        for index in range(len(users)):
            far_user = users[min(index + 2 * _PREFETCH_DISTANCE, len(users) - 1)]
            near_user = users[min(index + _PREFETCH_DISTANCE, len(users) - 1)]
            _prefetch_users(arrays, far_user, near_user)
            set_due_by(user_timers, users[index], _rerate_user(arrays, users[index], stream_time, trend_time))
    arrays.counters[0].trend_time = trend_time
    recount_items(arrays)
    # Items come second, because a first sale can change an item's launch time.
    while has_due_keys(item_timers, stream_time):
        items = item_timers.due_keys[: pop_due_keys(item_timers, stream_time)]
        for index in range(len(items)):
            prefetch(arrays.items, items[min(index + _PREFETCH_DISTANCE, len(items) - 1)])
            set_due_by(item_timers, items[index], _rerate_item(arrays, items[index], stream_time))


@kernel
def set_keys_due_now(timers: TimerTree, keys: Array) -> None:
    """Make all `keys` due in the next `update_due_ratings`."""
    for index in range(len(keys)):
        set_due_now(timers, keys[index])


@jit_inline
def _prefetch_users(arrays: IndexArrays, far_user: int, near_user: int) -> None:
    """Prefetch the spans of `far_user`, and the lists of `near_user`, whose spans are cached by now."""
    sales = arrays.interactions.sales
    rows = arrays.rows
    prefetch(sales.spans, far_user)
    prefetch(rows.spans, far_user)
    prefetch_end = min(sales.spans[near_user].length + (_SALES_PER_CACHE_LINE - 1), _MAX_PREFETCHED_SALES)
    for offset in range(0, prefetch_end, _SALES_PER_CACHE_LINE):
        prefetch(sales.data, sales.spans[near_user].start + offset)
        prefetch(rows.data, rows.spans[near_user].start + offset)
    prefetch(arrays.rating_sums, near_user)
    prefetch(arrays.squared_norms, near_user)
    prefetch(arrays.users, near_user)


@jit_inline
def _rerate_user(arrays: IndexArrays, user: int, stream_time: int, trend_time: int) -> int:
    """Update the row of `user` from their sales, and return the time at which the user is next due."""
    item_count, next_boundary_time = _mark_purchase_groups(arrays, user, stream_time, trend_time)
    has_changed = _update_row_entries(arrays, user)
    if item_count > arrays.rows.spans[user].length:
        _add_row_entries(arrays, user)
        has_changed = True
    if has_changed:
        _record_row_change(arrays, user)
    return next_boundary_time


@jit_inline
def _mark_purchase_groups(
    arrays: IndexArrays, user: int, stream_time: int, trend_time: int
) -> tuple[int, int]:
    """Set `item_marks` of each item that `user` bought to 1 + the purchase group of its latest sale.

    Return the count of marked items, and the next time at which a group changes or a future sale is reached.
    """
    sales = get_entries(arrays.interactions.sales, user)
    previous_trend_time = arrays.counters[0].trend_time
    item_count = 0
    next_boundary_time = MAX_TIME
    for index in range(len(sales) - 1, -1, -1):
        item = int64(sales[index].other_index)
        time = get_time(sales[index])
        if time > stream_time:
            next_boundary_time = min(next_boundary_time, time)
        if (time > trend_time) != (time > previous_trend_time):
            reclassify_sale(arrays, item, time, trend_time)
        if not arrays.item_marks[item]:
            group, boundary_time = find_time_group(arrays.time_groups.purchase_boundaries, time, stream_time)
            arrays.item_marks[item] = group + 1
            item_count += 1
            next_boundary_time = min(next_boundary_time, boundary_time)
    return item_count, next_boundary_time


@jit_inline
def _update_row_entries(arrays: IndexArrays, user: int) -> bool:
    """Copy the marked groups into the row of `user`, delete its unmarked items, and clear its items' marks.

    Return True if the row changed.
    """
    row = get_entries(arrays.rows, user)
    retained_count = int64(0)
    has_changed = False
    for index in range(len(row)):
        entry = row[index]
        group = arrays.item_marks[entry.item] - 1
        arrays.item_marks[entry.item] = 0
        if group != entry.group:
            new_rating = 0.0 if group == _NOT_OWNED else get_rating(arrays, entry.item, group)
            _update_row_sums(arrays, user, get_rating(arrays, entry.item, entry.group), new_rating)
            has_changed = True
        if group == _NOT_OWNED:
            _remove_buyer(arrays, user, entry)
            continue
        if group != entry.group:
            buyers = get_entries(arrays.buyers, int64(entry.item))
            buyers[_find_buyer_position(buyers, user, entry)].group = group
            entry.group = group
        if retained_count != index:
            row[retained_count] = entry
        retained_count += 1
    resize_list(arrays.rows, user, retained_count)
    return has_changed


@jit_inline
def _add_row_entries(arrays: IndexArrays, user: int) -> None:
    """Add the items that are still marked to the row of `user`, and `user` to their buyer lists."""
    sales = get_entries(arrays.interactions.sales, user)
    sorted_count = int64(arrays.rows.spans[user].length)
    for index in range(len(sales)):
        if arrays.item_marks[sales[index].other_index]:
            span = arrays.buyers.spans[sales[index].other_index]
            prefetch(arrays.buyers.data, span.start + span.length)
            prefetch(arrays.items, sales[index].other_index + 1)  # `group` is near the end of an ITEM record.
    for index in range(len(sales)):
        item = int64(sales[index].other_index)
        if arrays.item_marks[item]:
            entry = arrays.rows.data[append_entry(arrays.rows, user)]
            entry.item = item
            entry.buyer_position = arrays.buyers.spans[item].length % _BUYER_POSITION_MODULUS
            buyer = arrays.buyers.data[append_entry(arrays.buyers, item)]
            group = arrays.item_marks[item] - 1
            buyer.user = user
            buyer.group = group
            entry.group = group
            arrays.item_marks[item] = 0
            _update_row_sums(arrays, user, 0.0, get_rating(arrays, entry.item, entry.group))
    _sort_row(get_entries(arrays.rows, user), sorted_count, arrays.scratch_row, None)


@jit_inline
def _has_higher_item(left: Record, right: Record, _: None) -> bool:
    return bool(left.item > right.item)


_sort_row = create_merge_sort(_has_higher_item)


@jit_inline
def _find_buyer_position(buyers: Array, user: int, entry: Record) -> int:
    """Return the index of `user` in `buyers`, given its low bits in the user's row `entry`."""
    position = int64(entry.buyer_position)
    while position + _BUYER_POSITION_MODULUS < len(buyers) and buyers[position].user != user:
        position += _BUYER_POSITION_MODULUS
    return position


@jit_inline
def _remove_buyer(arrays: IndexArrays, user: int, entry: Record) -> None:
    """Remove `user` from the buyers of `entry.item`, by moving the last buyer into that position."""
    item = int64(entry.item)
    buyers = get_entries(arrays.buyers, item)
    position = _find_buyer_position(buyers, user, entry)
    last_position = len(buyers) - 1
    if position != last_position:
        buyers[position] = buyers[last_position]
        moved_buyer_row = get_entries(arrays.rows, int64(buyers[position].user))
        moved_buyer_row[_find_row_position(moved_buyer_row, item)].buyer_position = entry.buyer_position
    resize_list(arrays.buyers, item, last_position)


@jit_inline
def _find_row_position(row: Array, item: int) -> int:
    """Return the index of `item` in `row`, by binary search."""
    low = 0
    high = len(row)
    while low < high:
        middle = (low + high) // 2
        if row[middle].item < item:
            low = middle + 1
        else:
            high = middle
    return low


@jit_inline
def _update_row_sums(arrays: IndexArrays, user: int, old_rating: float, new_rating: float) -> None:
    arrays.rating_sums[user] += new_rating - old_rating
    arrays.squared_norms[user] += new_rating * new_rating - old_rating * old_rating


@jit_inline
def _rerate_item(arrays: IndexArrays, item: int, stream_time: int) -> int:
    """Update the trend, launch time, group and flags of `item`, and return its next due time."""
    item_record = arrays.items[item]
    counters = arrays.counters[0]
    item_record.buyer_count = arrays.buyers.spans[item].length
    update_trend(item_record)
    launch_time = (
        item_record.first_sale_time if item_record.launched_at == MAX_TIME else item_record.launched_at
    )
    group, next_boundary_time = find_time_group(
        arrays.time_groups.launch_boundaries, launch_time, stream_time
    )
    if group != item_record.group:
        _set_launch_group(arrays, item, group)
    is_known = launch_time <= stream_time or item_record.first_sale_time != MAX_TIME
    is_eligible = is_eligible_at(item_record, launch_time, stream_time)
    if (
        is_known != item_record.known
        or is_eligible != item_record.eligible
        or launch_time != item_record.launch_time
    ):
        counters.known_item_count += int64(is_known) - int64(item_record.known)
        counters.revision += 1
        item_record.known = is_known
        item_record.eligible = is_eligible
        item_record.launch_time = launch_time
    return int(launch_time) if launch_time > stream_time else next_boundary_time


@jit_inline
def _set_launch_group(arrays: IndexArrays, item: int, group: int) -> None:
    """Move `item` to the launch `group`, and update the row sums of all its buyers."""
    old_ratings = arrays.time_groups.rating_table[arrays.items[item].group]
    new_ratings = arrays.time_groups.rating_table[group]
    arrays.items[item].group = group
    arrays.counters[0].revision += 1
    buyers = get_entries(arrays.buyers, item)
    for position in range(len(buyers)):
        user = int64(buyers[position].user)
        purchase_group = buyers[position].group
        _update_row_sums(arrays, user, old_ratings[purchase_group], new_ratings[purchase_group])
        _record_row_change(arrays, user)


@jit_inline
def _record_row_change(arrays: IndexArrays, user: int) -> None:
    counters = arrays.counters[0]
    counters.revision += 1
    if not arrays.users[user].row_changed:
        arrays.users[user].row_changed = True
        arrays.changed_rows[counters.changed_row_count] = user
        counters.changed_row_count += 1
