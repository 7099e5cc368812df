"""Merge lines into users' interactions: deduplicate, apply deletion cutoffs, and update the sales."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from recommender.events import MAX_TIME, EventType
from recommender.index.index_arrays import SALE_CHANGE, USERS_PER_BLOCK, IndexArrays
from recommender.index.interactions import (
    INTERACTION,
    MAX_SORT_KEY_TIME,
    SALE,
    Interactions,
    copy_details,
    count_interactions,
    count_records,
    get_oldest_time,
    get_time,
    is_sale_after,
    make_sort_key,
    sort_interactions,
    unpack_interactions,
)
from recommender.index.item_statistics import add_sale, remove_sale
from recommender.index.orders import OrderBuffers, resolve_orders
from recommender.native.arrays import Array, Record
from recommender.native.intrinsics import prefetch
from recommender.native.jit import int64, jit_inline, kernel
from recommender.structures.ragged_array import append_entry, get_entries, resize_list
from recommender.structures.timer_tree import set_due_now

_PREFETCH_DISTANCE = 8  # loop iterations


class NewInteractions(NamedTuple):
    """INTERACTION_LINE records, and parallel uint32 arrays of their users and items in the index."""

    lines: Array
    users: Array
    items: Array


class _Scratch(NamedTuple):
    records: Array
    sort_records: Array
    sales: Array
    orders: OrderBuffers


class _Output(NamedTuple):
    """What the merge adds. Records and returned items are stored once their capacity is reserved."""

    sale_changes: Array
    records: Array
    record_users: Array
    returned_items: Array
    returned_item_users: Array


def merge_interactions(
    arrays: IndexArrays,
    new: NewInteractions,
    other_users: Array,
    retention_cutoff: int,
    get_erasure_times: Callable[[Array], Array],
    item_hashes: Array,
) -> tuple[IndexArrays, Array]:
    """Merge `new` into its users' interactions, and make those and `other_users` due for re-rating.

    Their interactions at or before `retention_cutoff`, or their time from `get_erasure_times`, are deleted.
    Return the new arrays and the SALE_CHANGE records. Raise ValueError, and change nothing, if a time does
    not fit in a sort key.
    """
    times = new.lines["time"]
    if max(times.max(initial=0), -int(times.min(initial=0))) > MAX_SORT_KEY_TIME:
        raise ValueError(f"a time is over {MAX_SORT_KEY_TIME:,} milliseconds from 1970")
    arrays, growths = _reserve_sales(arrays, np.concatenate([new.users, other_users.astype(np.uint32)]))
    total_count, max_count = _group_lines_by_user(arrays.interactions, growths, new.users)
    output = _Output(
        sale_changes=np.empty(total_count, SALE_CHANGE),
        records=np.empty(total_count, INTERACTION),
        record_users=np.empty(total_count, np.uint32),
        returned_items=np.empty(total_count, np.uint32),
        returned_item_users=np.empty(total_count, np.uint32),
    )
    scratch = _Scratch(
        records=np.empty(max_count, INTERACTION),
        sort_records=np.empty(max_count, INTERACTION),
        sales=np.empty(max_count, SALE),
        orders=OrderBuffers.allocate(max_count),
    )
    erasure_times = get_erasure_times(growths["key"])
    change_count, record_count, returned_count = _merge_users(
        arrays, growths, new, retention_cutoff, erasure_times, item_hashes, scratch, output
    )
    if record_count:
        interactions = arrays.interactions.allocate_record_lists()
        records = interactions.records.append_entries(
            output.record_users[:record_count], output.records[:record_count]
        )
        returned_items = interactions.returned_items.append_entries(
            output.returned_item_users[:returned_count], output.returned_items[:returned_count]
        )
        arrays = arrays._replace(
            interactions=interactions._replace(records=records, returned_items=returned_items)
        )
    return arrays, output.sale_changes[:change_count]


def _reserve_sales(arrays: IndexArrays, users: Array) -> tuple[IndexArrays, Array]:
    """Reserve a sale for each of `users`, and for each of their records that could become one again."""
    interactions = arrays.interactions
    if interactions.has_records:
        distinct_users = np.unique(users)
        unsold_counts = interactions.get_lengths(distinct_users) - interactions.sales.get_lengths(
            distinct_users
        )
        users = np.concatenate([users, np.repeat(distinct_users, unsold_counts)])
    sales, growths = interactions.sales.reserve_entries(users)
    if sales is not interactions.sales:
        arrays = arrays._replace(interactions=interactions._replace(sales=sales))
    return arrays, growths


@kernel
def find_expired_users(
    interactions: Interactions, oldest_times: Array, retention_cutoff: int, output: Array
) -> int:
    """Write the users with an interaction at or before `retention_cutoff` to `output`. Return their count.

    `output` has one element per user. The caller must merge these users next, because until then
    `oldest_times` does not cover them.
    """
    count = 0
    for block in range(len(oldest_times)):
        if oldest_times[block] <= retention_cutoff:
            oldest_times[block] = MAX_TIME
            for user in range(block * USERS_PER_BLOCK, min((block + 1) * USERS_PER_BLOCK, len(output))):
                time = get_oldest_time(interactions, user)
                if time <= retention_cutoff:
                    output[count] = user
                    count += 1
                else:
                    oldest_times[block] = min(oldest_times[block], time)
    return count


@kernel
def _group_lines_by_user(interactions: Interactions, growths: Array, line_users: Array) -> tuple[int, int]:
    """Store each line's index in the `sort_key` of a reserved entry after the end of its user's sales.

    Set each growth's `added_count` to its number of lines. Return the sum and the maximum of the users'
    interaction counts, lines included.
    """
    sales = interactions.sales
    for line_index in range(len(line_users)):
        sales.data[append_entry(sales, int64(line_users[line_index]))].sort_key = line_index
    total_count = 0
    max_count = 0
    for index in range(len(growths)):
        growth = growths[index]
        growth.added_count = sales.spans[growth.key].length - growth.length
        sales.spans[growth.key].length = growth.length
        count = count_interactions(interactions, int64(growth.key)) + growth.added_count
        total_count += count
        max_count = max(max_count, count)
    return total_count, max_count


@kernel
def _merge_users(
    arrays: IndexArrays,
    growths: Array,
    new: NewInteractions,
    retention_cutoff: int,
    erasure_times: Array,
    item_hashes: Array,
    scratch: _Scratch,
    output: _Output,
) -> tuple[int, int, int]:
    """Merge the grouped lines. Return the counts of sale changes, records and returned items in `output`."""
    interactions = arrays.interactions
    sales = interactions.sales
    change_count = int64(0)
    record_count = int64(0)
    returned_count = int64(0)
    for index in range(len(growths)):
        # 1. Collect the user's stored and new interactions, in order.
        user = int64(growths[index].key)
        upcoming_user = growths[min(index + _PREFETCH_DISTANCE, len(growths) - 1)].key
        prefetch(sales.data, sales.spans[upcoming_user].start)
        stored_count = unpack_interactions(interactions, user, scratch.records)
        reserved_start = sales.spans[user].start + growths[index].length
        for offset in range(growths[index].added_count):
            record = scratch.records[stored_count + offset]
            line_index = sales.data[reserved_start + offset].sort_key
            copy_details(new.lines[line_index], record)
            record.item = new.items[line_index]
            record.sort_key = make_sort_key(new.lines[line_index].time, int64(item_hashes[record.item]))
            upcoming_item = new.items[min(line_index + 2 * _PREFETCH_DISTANCE, len(new.items) - 1)]
            _prefetch_item(arrays, item_hashes, int64(upcoming_item))
        unfiltered_records = scratch.records[: stored_count + growths[index].added_count]
        sort_interactions(unfiltered_records, stored_count, scratch.sort_records, interactions.item_ids)
        retained_count, needs_records = _filter_records(
            unfiltered_records, retention_cutoff, erasure_times[index]
        )
        records = scratch.records[:retained_count]

        # 2. Replace the user's records and returned items.
        has_returned_items = False
        if count_records(interactions, user):
            has_returned_items = interactions.returned_items.spans[user].length > 0
            interactions.records.spans[user].length = 0
            interactions.returned_items.spans[user].length = 0
        if needs_records:
            new_returned_count = resolve_orders(
                records,
                interactions.item_ids,
                scratch.orders,
                arrays.item_marks,
                output.returned_items[returned_count:],
            )
            has_returned_items |= new_returned_count > 0
            for _ in range(new_returned_count):
                output.returned_item_users[returned_count] = user
                returned_count += 1
            for position in range(len(records)):
                output.records[record_count] = records[position]
                output.record_users[record_count] = user
                record_count += 1
        arrays.counters[0].revision += has_returned_items  # They alter a list even if the row is unchanged.

        # 3. Replace the user's sales.
        new_sales = scratch.sales[: _collect_sales(records, needs_records, scratch)]
        change_count = _replace_sales(arrays, user, new_sales, output.sale_changes, change_count)
        if len(records):
            block = user // USERS_PER_BLOCK
            arrays.oldest_times[block] = min(arrays.oldest_times[block], get_time(records[0]))
        set_due_now(arrays.user_timers, user)
    return change_count, record_count, returned_count


@jit_inline
def _prefetch_item(arrays: IndexArrays, item_hashes: Array, item: int) -> None:
    prefetch(arrays.items, item)
    prefetch(arrays.items, item + 1)  # An ITEM record spans two cache lines.
    prefetch(arrays.item_timers.due_times, item)
    prefetch(item_hashes, item)


@jit_inline
def _filter_records(records: Array, retention_cutoff: int, erasure_time: int) -> tuple[int, bool]:
    """Move the sorted `records` that are neither expired, erased nor duplicates to the front.

    Return their count, and whether any is more than a purchase without details.
    """
    count = int64(0)
    needs_records = False
    for index in range(len(records)):
        record = records[index]
        if get_time(record) <= retention_cutoff or get_time(record) - record.lead_ms <= erasure_time:
            continue
        if count and _is_superseded(records[count - 1], record):
            count -= 1
            record.lead_ms = min(record.lead_ms, records[count].lead_ms)  # the later arrival
        records[count] = record
        count += 1
    for index in range(count):
        record = records[index]
        needs_records |= record.event_type != EventType.PURCHASE or record.lead_ms > 0 or _has_details(record)
    return count, needs_records


@jit_inline
def _is_superseded(previous: Record, record: Record) -> bool:
    """Return whether `previous` is the same interaction as `record`, with the same details or with none."""
    if previous.sort_key != record.sort_key or previous.item != record.item:
        return False
    has_same_details = (
        previous.order_hash == record.order_hash
        and previous.quantity == record.quantity
        and previous.value == record.value
    )
    return bool(previous.event_type == record.event_type and (has_same_details or not _has_details(previous)))


@jit_inline
def _has_details(record: Record) -> bool:
    return bool(record.order_hash != 0 or record.quantity != 0 or record.value != 0)


@jit_inline
def _collect_sales(records: Array, is_resolved: bool, scratch: _Scratch) -> int:
    """Write the sales among `records` to `scratch.sales`, and return their count.

    Unless `is_resolved` by `resolve_orders`, all are sales. Orders of one item at one time are one sale.
    """
    sales = scratch.sales
    count = int64(0)
    for index in range(len(records)):
        record = records[index]
        if is_resolved and not scratch.orders.states[index].is_sold:
            continue
        if (
            not count
            or sales[count - 1].sort_key != record.sort_key
            or sales[count - 1].other_index != record.item
        ):
            sales[count].sort_key = record.sort_key
            sales[count].other_index = record.item
            count += 1
    return count


@jit_inline
def _replace_sales(
    arrays: IndexArrays, user: int, new_sales: Array, changes: Array, change_count: int
) -> int:
    """Store `new_sales` for `user`, append the differences to `changes`, and return their new count."""
    old_sales = get_entries(arrays.interactions.sales, user)
    old_count = len(old_sales)
    new_count = len(new_sales)
    while old_count or new_count:
        is_added = old_count == 0
        if old_count and new_count:
            old = old_sales[old_count - 1]
            new = new_sales[new_count - 1]
            if old.sort_key == new.sort_key and old.other_index == new.other_index:
                old_count -= 1
                new_count -= 1
                continue
            is_added = is_sale_after(
                new.sort_key, new.other_index, old.sort_key, old.other_index, arrays.interactions.item_ids
            )
        sale = new_sales[new_count - 1] if is_added else old_sales[old_count - 1]
        _record_sale_change(arrays, user, sale, is_added, changes[change_count])
        change_count += 1
        new_count -= is_added
        old_count -= not is_added
    stored_sales = resize_list(arrays.interactions.sales, user, len(new_sales))
    for index in range(len(new_sales)):
        stored_sales[index] = new_sales[index]
    return change_count


@jit_inline
def _record_sale_change(arrays: IndexArrays, user: int, sale: Record, is_added: bool, change: Record) -> None:
    """Fill `change` from `sale`, and update the item's statistics."""
    change.user = user
    change.item = sale.other_index
    change.time = get_time(sale)
    change.added = is_added
    if is_added:
        add_sale(arrays, int64(sale.other_index), get_time(sale))
    else:
        remove_sale(arrays, int64(sale.other_index), get_time(sale))
