"""The message types of every topic.

The published JSON schemas are generated from these structs, and their docstrings become the descriptions.
"""

from typing import Annotated, Any, Literal

import orjson
from msgspec import Meta, Struct

from recommender.notification_settings import NotificationReason
from recommender.reasons import Reason

SCHEMA_VERSION = 1
MAX_RECORD_BYTES = 1_000_000
MAX_ID_LENGTH = 512
MAX_NESTING = 100
MAX_QUANTITY = 1e12
MAX_VALUE = 1e15
MAX_REJECTED_VALUE_BYTES = 64 * 1024

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int
Time = Annotated[str, Meta(description="RFC 3339, in UTC if it has no offset.")] | int | float
DateTimeString = Annotated[str, Meta(extra_json_schema={"format": "date-time"})]
RejectionCode = Literal["not_json", "bad_field", "bad_time", "over_limit", "no_value", "lost"]


class PurchaseMessage(Struct, gc=False):
    """A purchase, refund or cancellation of `item_id` or `item_ids`, or an erase.

    A time may be Unix seconds or ms. The type, status and quantity fields of order exports also apply.
    """

    user_id: Id
    item_id: Id | None = None
    item_ids: list[Id] | None = None
    timestamp: Time | None = None
    type: Literal["purchase", "refund", "cancellation", "erase"] | None = None
    order_id: Id | None = None
    quantity: Annotated[float, Meta(description="Units of each item. Negative for a refund.")] | None = None
    value: Annotated[float, Meta(description="The revenue of all the items together.")] | None = None


class ItemMessage(Struct):
    """A launch, or a change to an item. For each field and attribute the newest `timestamp` wins."""

    item_id: Id
    timestamp: Time | None = None
    launched_at: Time | None = None
    title: str | None = None
    categories: list[str] | None = None
    available: bool | None = None
    recommendable: bool | None = None
    attributes: dict[str, Any] | None = None


class ListedItem(Struct, omit_defaults=True, gc=False):
    """`because` is the user's purchase that led to the item, if one did."""

    item_id: str
    score: float
    reason: Reason
    because: str | None = None


class ListMessage(Struct, gc=False):
    """A user's list, best first. Their highest `version` is current. `added` is what the last one lacked."""

    user_id: str
    version: int
    as_of: DateTimeString
    added: list[str]
    items: list[ListedItem]
    ranker: str
    schema_version: int


class LiveItem(ListedItem, omit_defaults=True, gc=False):
    """A listed item, with what the shop has said of it."""

    title: str | None = None
    attributes: dict[str, Any] | None = None


class LiveList(Struct, gc=False):
    """A list computed now, best first."""

    user_id: str | None
    as_of: DateTimeString
    items: list[LiveItem]
    ranker: str
    schema_version: int


class Notification(Struct):
    """Worth a push until `expires_at`. A redelivery has the same `notification_id`."""

    notification_id: str
    user_id: str
    item_id: str
    title: str | None
    attributes: dict[str, Any]
    reason: NotificationReason
    as_of: DateTimeString
    expires_at: DateTimeString
    schema_version: int


class Rejection(Struct):
    """A record that could not be used. `value` is its first 64 KB, as text."""

    reason: str
    code: RejectionCode
    topic: str
    partition: int
    offset: int
    length: int
    value: str | None


def encode_tombstone(user_id: str, version: int | None) -> bytes:
    """Return a JSON form of a tombstone, for outputs that cannot carry a record without a value."""
    return orjson.dumps({"user_id": user_id, "version": version, "items": [], "erased": True})
