"""A reference implementation of the order rules in docs/messages.md, which shares no code with `recommender`.

A reversal is a refund or a cancellation. Times are in Unix milliseconds, except in `Outcome.sales`.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

_EVENT_TYPES = ["purchase", "refund", "cancellation"]  # in the order in which they apply at one time


class Interaction(NamedTuple):
    """One line of a message. The fields after `event_type` are 0 if absent."""

    user_id: str
    item_id: str  # empty for the reversal of a whole order
    time: int
    event_type: str = "purchase"
    order_hash: int = 0  # identifies the order, and breaks ties on time
    quantity: float = 0
    value: float = 0
    lead_ms: int = 0  # how far `time` is ahead of the arrival


class Outcome(NamedTuple):
    """What a set of interactions and erasures amounts to."""

    stored: set[Interaction]  # with `lead_ms` set to 0
    sales: set[tuple[str, str, float]]  # (user_id, item_id, Unix seconds), as `Reference` takes them
    returned: set[tuple[str, str]]  # (user_id, item_id)


@dataclass(eq=False)
class _Purchase:
    time: int
    order_hash: int
    units: Fraction  # not yet refunded, or 0 if unknown
    is_sold: bool = True


def resolve_interactions(interactions, erasures=()):
    """Return the `Outcome` of `interactions` and of the (user_id, time) `erasures`, both in any order."""
    stored = _select_stored(interactions, erasures)
    lines_by_user = defaultdict(list)
    for line in sorted(stored, key=_get_sort_key):
        lines_by_user[line.user_id].append(line)

    outcome = Outcome(stored, set(), set())
    for user_id, lines in lines_by_user.items():
        for item_id in {line.item_id for line in lines} - {""}:
            sale_times, return_times = _resolve_item(item_id, lines)
            outcome.sales.update((user_id, item_id, time / 1000) for time in sale_times)
            # An item is returned unless one of its remaining purchases is later than the return.
            if return_times and max(return_times) >= max(sale_times, default=-math.inf):
                outcome.returned.add((user_id, item_id))
    return outcome


def _select_stored(interactions, erasures):
    """Return the distinct lines that arrived after their user's erasure. Details replace a bare copy."""
    erasure_times = dict(sorted(erasures))
    lines = {
        line._replace(lead_ms=0)
        for line in interactions
        if line.time - line.lead_ms > erasure_times.get(line.user_id, -math.inf)
    }
    bare_copies = {Interaction(*line[:4]) for line in lines if line.order_hash or line.quantity or line.value}
    return lines - bare_copies


def _resolve_item(item_id, user_lines):
    """Return the times of the sales and of the returns of `item_id`, from one user's sorted lines."""
    user_reversals = [line for line in user_lines if line.event_type != "purchase"]
    reversals = [line for line in user_reversals if line.item_id == item_id]
    purchases = _identify_purchases(
        [line for line in user_lines if line.item_id == item_id and line.event_type == "purchase"],
        [line.time for line in user_reversals],
    )
    return_times = []

    # 1. A reversal that names a stored order applies to it, whatever their times.
    ordered_purchases = {purchase.order_hash: purchase for purchase in purchases if purchase.order_hash}
    for order_hash, purchase in ordered_purchases.items():
        own_reversals = [line for line in reversals if line.order_hash == order_hash]
        for previous, reversal in pairwise([None, *own_reversals]):
            if not (previous and _find_reversal_copy(previous, reversal)):
                _reverse_units(purchase, reversal, _to_units(reversal.quantity), return_times)

        # 2. The reversal of a whole order takes what remains.
        whole_reversals = [
            line for line in user_reversals if not line.item_id and line.order_hash == order_hash
        ]
        if whole_reversals and purchase.is_sold:
            purchase.is_sold = False
            return_times += [line.time for line in whole_reversals if line.event_type == "refund"]

    # 3. The other reversals apply in time order.
    copies = {_find_reversal_copy(earlier, later) for earlier, later in pairwise(reversals)}
    for reversal in reversals:
        if reversal.order_hash not in ordered_purchases and reversal not in copies:
            _reverse_latest_purchases(purchases, reversal, return_times)
    return [purchase.time for purchase in purchases if purchase.is_sold], return_times


def _identify_purchases(lines, reversal_times):
    """Merge the copies among the purchase `lines`. Each purchase has the earliest time and the most units."""
    purchases = []
    for line in lines:
        matches = [other for other in purchases if line.order_hash and other.order_hash == line.order_hash]
        matches += [
            other
            for other in purchases[-1:]
            if _is_copy_without_order(other, line)
            and not any(other.time < time < line.time for time in reversal_times)
        ]
        if matches:
            matches[0].order_hash = matches[0].order_hash or line.order_hash
            matches[0].units = max(matches[0].units, _to_units(line.quantity))
        else:
            purchases.append(_Purchase(line.time, line.order_hash, _to_units(line.quantity)))
    return purchases


def _find_reversal_copy(earlier, later):
    """Return whichever of two consecutive reversals only repeats the other, or None."""
    if earlier.event_type != later.event_type:
        return None
    if earlier.order_hash and earlier.order_hash == later.order_hash:
        return later if earlier.quantity == later.quantity and _is_same_moment(earlier, later) else None
    copy, original = (later, earlier) if earlier.order_hash else (earlier, later)
    return (
        copy if _is_copy_without_order(earlier, later) and copy.quantity in (0, original.quantity) else None
    )


def _is_copy_without_order(earlier, later):
    match bool(earlier.order_hash) + bool(later.order_hash):
        case 0:
            return earlier.time == later.time
        case 1:
            return _is_same_moment(earlier, later)
    return False


def _is_same_moment(earlier, later):
    """Return whether `earlier` has the time of `later`, either exactly or truncated to seconds."""
    return earlier.time in (later.time, later.time // 1000 * 1000)


def _reverse_latest_purchases(purchases, reversal, return_times):
    """Apply `reversal` to the latest of `purchases` at or before its time, and excess units to older ones."""
    is_refund = reversal.event_type == "refund"
    units = _to_units(reversal.quantity)
    for purchase in reversed(purchases):
        if not purchase.is_sold or purchase.time > reversal.time:
            continue
        is_other_order = purchase.order_hash and reversal.order_hash
        if is_other_order or not (is_refund or _is_same_moment(purchase, reversal)):
            break
        units = _reverse_units(purchase, reversal, units, return_times)
        if not units or reversal.order_hash:
            return
    if is_refund:  # The item was returned, although its purchase is not stored.
        return_times.append(reversal.time)


def _reverse_units(purchase, reversal, units, return_times):
    """Take `units` from `purchase`, or all unless both quantities are known. Return the excess."""
    is_refund = reversal.event_type == "refund"
    has_quantities = is_refund and units and purchase.units
    if has_quantities and purchase.is_sold and units < purchase.units:
        purchase.units -= units
        return 0
    purchase.is_sold = False
    if is_refund:
        return_times.append(reversal.time)
    return units - purchase.units if has_quantities else 0


def _to_units(quantity):
    return Fraction(str(quantity))


def _get_sort_key(line):
    return line.time, _EVENT_TYPES.index(line.event_type), line.order_hash, line.quantity, line.value
