"""Decides what a purchase message or a table's row means, from its type, status and quantity.

Topics, HTTP and files all use `classify_record`. docs/messages.md states its rules.
"""

import re
from enum import StrEnum
from functools import lru_cache

from streams.messages.field_aliases import normalize_name

GUEST_REASON = "no customer (a guest)"


class Action(StrEnum):
    """The meaning of a record. The first four values are also message types."""

    PURCHASE = "purchase"
    REFUND = "refund"
    CANCELLATION = "cancellation"
    ERASE = "erase"
    CREDIT_NOTE = "credit_note"  # a refund whose order id is its own number, and is therefore dropped
    RETURNED_PURCHASE = "returned_purchase"  # a purchase and its refund
    OTHER_EVENT = "other_event"
    ZERO_QUANTITY = "zero_quantity"
    UNPAID = "unpaid"
    AMBIGUOUS_CANCELLATION = "ambiguous_cancellation"


# The actions that store nothing.
FILTER_REASONS = {
    Action.OTHER_EVENT: "not a purchase or a refund",
    Action.ZERO_QUANTITY: "a quantity of 0",
    Action.UNPAID: "the order was never paid",
    Action.AMBIGUOUS_CANCELLATION: "the order was cancelled, and has no order id or time of day",
}
REFUND_ACTIONS = (Action.REFUND, Action.CREDIT_NOTE, Action.RETURNED_PURCHASE)

# Keywords and statuses are spelled as `_normalize_keyword` returns them.
_KEYWORDS_BY_ACTION = {
    Action.PURCHASE: "purchase purchased purchases order ordered buy bought sale sold transaction paid "
    "payment invoice ordercompleted completedorder orderplaced placedorder orderedproduct ordercreated "
    "orderpaid checkoutcompleted purchasecompleted",
    Action.REFUND: "refund refunded refunds return returned orderrefunded orderreturned",
    Action.CREDIT_NOTE: "creditnote",
    Action.CANCELLATION: "cancellation cancel cancelled canceled ordercancelled ordercanceled",
    Action.ERASE: "erase",
}
_ACTIONS_BY_KEYWORD = {
    keyword: action for action, keywords in _KEYWORDS_BY_ACTION.items() for keyword in keywords.split()
}
_OTHER_EVENT_PATTERN = re.compile(
    "(view|click|cart|basket|wishlist|search|impression|visit|checkout)(s|ed|item|product)?$"
    "|^(like|rate|rating|share|favou?rite|fav|pv|login|logout|signup)[sd]?$"
)
_RETURNED_STATUSES = frozenset(("refunded", "returned"))
_CANCELLED_STATUSES = frozenset(("cancelled", "canceled", "voided", "void"))
_UNPAID_STATUSES = frozenset(
    ("failed", "trash", "draft", "checkoutdraft", "autodraft", "expired", "declined")
)
_MAX_KEYWORD_LENGTH = 100  # characters; bounds the memory of the cache


def parse_event_type(text: str) -> Action | None:
    """Return the action that the event type `text` declares, or None if it is not a known event type."""
    keyword = _normalize_keyword(text[-_MAX_KEYWORD_LENGTH:])
    if keyword in _ACTIONS_BY_KEYWORD:
        return _ACTIONS_BY_KEYWORD[keyword]
    return Action.OTHER_EVENT if _OTHER_EVENT_PATTERN.search(keyword) else None


def classify_record(
    *,
    event_type: str | None,
    status: str | None,
    payment_status: str | None,
    has_cancellation_time: bool,
    quantity: float | None,
    has_order_id: bool,
    is_at_midnight: bool,
) -> Action:
    """Return the action of a record. Only the sign of `quantity` matters, and None is an absent field."""
    action = Action.PURCHASE if event_type is None else parse_event_type(event_type) or Action.OTHER_EVENT
    if action in (Action.ERASE, Action.OTHER_EVENT):
        return action
    if quantity is not None and quantity < 0 and action != Action.REFUND:
        action = Action.CREDIT_NOTE
    if action == Action.CANCELLATION:
        # A "cancel" event has its own time, so without an order id only a refund can find its purchase.
        is_message_type = normalize_name(event_type or "") == Action.CANCELLATION
        return action if has_order_id or is_message_type else Action.REFUND

    statuses = {_normalize_keyword(text[-_MAX_KEYWORD_LENGTH:]) for text in (status, payment_status) if text}
    if action == Action.PURCHASE:
        if statuses & _RETURNED_STATUSES:
            return Action.RETURNED_PURCHASE
        if has_cancellation_time or statuses & _CANCELLED_STATUSES:
            # A date alone would also match a reorder of the item on the same day.
            is_ambiguous = is_at_midnight and not has_order_id
            return Action.AMBIGUOUS_CANCELLATION if is_ambiguous else Action.CANCELLATION
    if quantity == 0:
        return Action.ZERO_QUANTITY
    return Action.UNPAID if statuses & _UNPAID_STATUSES else action


@lru_cache(maxsize=1024)
def _normalize_keyword(text: str) -> str:
    """Return a status or event type in lower case, without punctuation or WooCommerce's "wc-" prefix."""
    return normalize_name(text.lower().removeprefix("wc-"))
