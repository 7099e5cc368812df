"""Derive one user's sales and returned items from their purchases, refunds and cancellations.

The result depends only on the set of interactions, and takes linear time. docs/messages.md states the rules.
"""

from typing import NamedTuple

import numpy as np

from recommender.events import MIN_TIME, SECOND, EventType
from recommender.index.interactions import get_time
from recommender.native.arrays import Array, Record
from recommender.native.jit import int64, jit_function, jit_inline
from recommender.structures.vocabulary import IdStrings

_NOT_FOUND = -1
_REPORTED = -1  # the item mark of an item that is already in the output
_QUANTITY_TOLERANCE = 1e-6  # relative; quantities are float32
_ITEM_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)

# The state of one interaction. A purchase that was sent several times has its state in its earliest record.
_STATE = np.dtype(
    [
        ("order_hash", "u8"),  # of any of the purchase's records
        ("quantity", "f8"),  # the units not yet refunded, or 0 if unknown
        ("returned_at", "i8"),  # the time of a refund that left none of the units, or MIN_TIME
        ("previous_purchase", "i4"),  # of the same item
        ("last_refund", "i4"),  # the last one that named this purchase's order
        ("is_sold", "?"),
        ("is_applied", "?"),  # for a refund or cancellation
    ],
    align=True,
)


class OrderBuffers(NamedTuple):
    """Scratch space for `resolve_orders`."""

    states: Array  # parallel to the records
    order_table: Array  # open addressing, from (order hash, item) to a record index

    @classmethod
    def allocate(cls, max_record_count: int) -> OrderBuffers:
        """Allocate for users of up to `max_record_count` interactions."""
        return cls(np.empty(max_record_count, _STATE), np.empty(2 * max_record_count + 1, np.int32))


@jit_function
def resolve_orders(
    records: Array, item_ids: IdStrings, buffers: OrderBuffers, item_marks: Array, returned_items: Array
) -> int:
    """Set `buffers.states[index].is_sold` for each of one user's sorted, distinct `records`.

    Write the items that the user has returned and not bought since to `returned_items`, and return their
    count. `item_marks` is all zero before and after. Meanwhile it holds 1 + the index of an item's latest
    purchase.
    """
    states = buffers.states
    table = buffers.order_table[: 2 * len(records) + 1]
    for slot in range(len(table)):
        table[slot] = _NOT_FOUND

    reversal_count = _identify_purchases(records, states, table, item_marks)
    _clear_marks(records, item_marks)
    if reversal_count > 1:
        _skip_reversal_copies(records, states, item_marks)
        _clear_marks(records, item_marks)
    _apply_reversals_by_order(records, states, table, item_ids)
    _apply_reversals_by_time(records, states, item_marks)

    returned_count = 0
    for index in range(len(records)):
        item = records[index].item
        latest_sale = item_marks[item] - 1
        if states[index].returned_at == MIN_TIME or item_marks[item] == _REPORTED:
            continue
        if latest_sale == _NOT_FOUND or get_time(records[latest_sale]) <= states[index].returned_at:
            returned_items[returned_count] = item
            returned_count += 1
            item_marks[item] = _REPORTED
    _clear_marks(records, item_marks)
    return returned_count


@jit_inline
def _identify_purchases(records: Array, states: Array, table: Array, item_marks: Array) -> int:
    """Initialize `states`, and mark the earliest record of each distinct purchase as sold.

    Return the count of refunds and cancellations.
    """
    reversal_count = int64(0)
    reversal_time = int64(MIN_TIME)
    earlier_reversal_time = int64(MIN_TIME)  # the latest that is strictly before the current record's time
    for index in range(len(records)):
        record = records[index]
        if reversal_time < get_time(record):
            earlier_reversal_time = reversal_time
        state = states[index]
        state.order_hash = record.order_hash
        state.quantity = record.quantity
        state.returned_at = MIN_TIME
        state.last_refund = _NOT_FOUND
        state.is_sold = False
        state.is_applied = False
        if record.event_type != EventType.PURCHASE:
            reversal_count += 1
            reversal_time = get_time(record)
            continue

        slot = _find_slot(records, states, table, record.order_hash, int64(record.item))
        purchase = int64(table[slot])
        if purchase == _NOT_FOUND:
            latest = int64(item_marks[record.item] - 1)
            # A reversal between two records shows that the earlier one's time is not truncated.
            may_be_copy = latest != _NOT_FOUND and earlier_reversal_time <= get_time(records[latest])
            is_copy = may_be_copy and _is_copy_without_order(records[latest], states[latest], record)
            purchase = latest if is_copy else int64(index)
        if record.order_hash:
            states[purchase].order_hash = record.order_hash
            table[slot] = purchase
        if purchase == index:
            state.is_sold = True
            item_marks[record.item] = index + 1
        else:
            states[purchase].quantity = max(states[purchase].quantity, state.quantity)
    return reversal_count


@jit_inline
def _skip_reversal_copies(records: Array, states: Array, item_marks: Array) -> None:
    """Where two consecutive reversals of an item are copies, mark the less detailed one as applied."""
    for index in range(len(records)):
        later = records[index]
        if later.event_type == EventType.PURCHASE:
            continue
        previous_index = item_marks[later.item] - 1
        item_marks[later.item] = index + 1
        if previous_index == _NOT_FOUND or records[previous_index].event_type != later.event_type:
            continue
        earlier = records[previous_index]
        has_same_quantity = earlier.quantity == later.quantity
        if earlier.order_hash and later.order_hash:
            is_alike = earlier.order_hash == later.order_hash and has_same_quantity
            states[index].is_applied |= is_alike and _is_same_moment(earlier, later)
        elif _is_copy_without_order(earlier, earlier, later):
            copy_index = index if earlier.order_hash else previous_index
            states[copy_index].is_applied |= has_same_quantity or records[copy_index].quantity == 0


@jit_inline
def _is_copy_without_order(earlier: Record, earlier_state: Record, later: Record) -> bool:
    """Return whether two records of one item, of which at least one has no order, are the same event."""
    if earlier_state.order_hash and later.order_hash:
        return False
    if earlier_state.order_hash or later.order_hash:
        return _is_same_moment(earlier, later)
    return get_time(earlier) == get_time(later)


@jit_inline
def _is_same_moment(earlier: Record, later: Record) -> bool:
    """Return whether the times are equal, or `earlier` is `later` truncated to seconds, as in exports."""
    time = get_time(later)
    return get_time(earlier) == time or get_time(earlier) == time - time % SECOND


@jit_inline
def _apply_reversals_by_order(records: Array, states: Array, table: Array, item_ids: IdStrings) -> None:
    """Apply the refunds and cancellations that name a stored order, whatever their times."""
    whole_order_item = int64(_NOT_FOUND)  # the index of WHOLE_ORDER, whose id is empty
    for index in range(len(records)):
        record = records[index]
        if record.event_type == EventType.PURCHASE or not record.order_hash:
            continue
        slot = _find_slot(records, states, table, record.order_hash, int64(record.item))
        if item_ids.offsets[record.item + 1] == item_ids.offsets[record.item]:
            whole_order_item = int64(record.item)
            if table[slot] == _NOT_FOUND or record.event_type == EventType.REFUND:
                table[slot] = index
            states[index].is_applied = True
        elif table[slot] != _NOT_FOUND:
            purchase = states[table[slot]]
            if not _is_refund_copy(records, int64(purchase.last_refund), record):
                _reverse_units(purchase, record, np.float64(record.quantity))
            purchase.last_refund = index
            states[index].is_applied = True

    for index in range(len(records) if whole_order_item != _NOT_FOUND else 0):
        if states[index].is_sold:
            slot = _find_slot(records, states, table, states[index].order_hash, whole_order_item)
            if table[slot] != _NOT_FOUND:
                _reverse_units(states[index], records[table[slot]], 0.0)


@jit_inline
def _is_refund_copy(records: Array, previous_index: int, refund: Record) -> bool:
    """Return whether `refund` repeats the previous one of its purchase, from another source."""
    if previous_index == _NOT_FOUND:
        return False
    previous = records[previous_index]
    is_alike = previous.event_type == refund.event_type and previous.quantity == refund.quantity
    return bool(is_alike and _is_same_moment(previous, refund))


@jit_inline
def _apply_reversals_by_time(records: Array, states: Array, item_marks: Array) -> None:
    """Apply the other refunds and cancellations to the latest purchases at or before their times.

    Each item's sold purchases form a stack, whose top is left in `item_marks`.
    """
    for index in range(len(records)):
        record = records[index]
        state = states[index]
        if state.is_sold:
            state.previous_purchase = item_marks[record.item] - 1
            item_marks[record.item] = index + 1
        if record.event_type == EventType.PURCHASE or state.is_applied:
            continue

        is_refund = record.event_type == EventType.REFUND
        quantity: float = np.float64(record.quantity)
        while True:
            latest = item_marks[record.item] - 1
            # The purchase of another order is never affected, nor is an earlier one by a cancellation.
            is_match = latest != _NOT_FOUND and not (record.order_hash and states[latest].order_hash)
            if not (is_match and (is_refund or _is_same_moment(records[latest], record))):
                state.returned_at = get_time(record) if is_refund else MIN_TIME
                break
            quantity = _reverse_units(states[latest], record, quantity)
            if not states[latest].is_sold:
                item_marks[record.item] = states[latest].previous_purchase + 1
            if not quantity or record.order_hash:
                break


@jit_inline
def _reverse_units(purchase: Record, reversal: Record, quantity: float) -> float:
    """Take `quantity` units, or all if it is 0, from the state `purchase`. Return the units in excess.

    A purchase of unknown quantity absorbs any refund whole, and a cancellation takes all units.
    """
    is_refund = reversal.event_type == EventType.REFUND
    tolerance = max(quantity, purchase.quantity) * _QUANTITY_TOLERANCE
    has_quantities = is_refund and quantity > 0 and purchase.quantity > 0
    if has_quantities and purchase.is_sold and quantity < purchase.quantity - tolerance:
        purchase.quantity -= quantity
        return 0.0
    purchase.is_sold = False
    if is_refund:
        purchase.returned_at = max(purchase.returned_at, get_time(reversal))
    excess = quantity - purchase.quantity
    return float(excess) if has_quantities and excess > tolerance else 0.0


@jit_function
def _find_slot(records: Array, states: Array, table: Array, order_hash: int, item: int) -> int:
    """Return the slot of `table` that holds the record of `order_hash` and `item`, or else an empty slot."""
    slot = int64((order_hash + np.uint64(item) * _ITEM_HASH_MULTIPLIER) % np.uint64(len(table)))
    while table[slot] != _NOT_FOUND:
        if states[table[slot]].order_hash == order_hash and records[table[slot]].item == item:
            break
        slot = slot + 1 if slot + 1 < len(table) else 0
    return slot


@jit_inline
def _clear_marks(records: Array, item_marks: Array) -> None:
    for index in range(len(records)):
        item_marks[records[index].item] = 0
