"""The columnar event batch that the index consumes, and time constants. Times are Unix milliseconds."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from recommender.native.arrays import Array
from recommender.user_ids import normalize_user_id

SECOND = 1000
HOUR = 3600 * SECOND
DAY = 24 * HOUR
# Sentinels that bound every real time. Adding an age to either does not overflow int64.
MIN_TIME = -(2**61)
MAX_TIME = 2**61
MIN_VALID_TIME = 631_152_000 * SECOND  # 1990. An earlier time is a data error, such as a blank read as 0.


class EventType(IntEnum):
    """What a user did with an item. The values are stored in Redis as one byte, and must never change.

    A message's `type` is the member's name in lower case.
    """

    PURCHASE = 0
    REFUND = 1
    CANCELLATION = 2  # The purchase did not take place. Unlike a refund, it says nothing against the item.


# The item id of a refund or cancellation of a whole order. No item can have it.
WHOLE_ORDER = ""

# The optional fields of an interaction. In each, 0 means that it is absent.
DETAIL_FIELDS = [
    ("order_hash", "<u8"),  # `hash_order_id` of the order id
    ("value", "<f8"),  # the line's revenue
    ("quantity", "<f4"),  # positive
    ("lead_ms", "<u4"),  # how far `time` is ahead of the event's arrival
]
# `user` and `item` are indexes into the batch's `user_ids` and `item_ids`.
BASE_FIELDS = [("user", "<u4"), ("item", "<u4"), ("time", "<i8"), ("event_type", "u1")]
INTERACTION_LINE = np.dtype(BASE_FIELDS + DETAIL_FIELDS)


class Erasure(NamedTuple):
    """A request to delete the interactions of `user_id` that are dated, or arrived, at or before `time`."""

    user_id: str
    time: int


class ItemChange(NamedTuple):
    """New values, as of `time`, for some catalogue `fields` of `item_id`."""

    item_id: str
    time: int
    fields: dict[str, Any]
    sequence: int = 0  # orders changes of equal `time`


def hash_order_id(order_id: str) -> int:
    """Return the non-zero 64-bit hash that is stored in place of `order_id`."""
    return int.from_bytes(hashlib.blake2b(order_id.encode(), digest_size=8).digest(), "little") or 1


def _factorize_ids(ids: Sequence[str]) -> tuple[list[str], Array]:
    """Return the distinct `ids` in order of first occurrence, and the index of each of `ids` among them."""
    index_by_id: dict[str, int] = defaultdict(count().__next__)  # A missing id gets the next index.
    indexes = np.fromiter(map(index_by_id.__getitem__, ids), np.uint32, len(ids))
    return list(index_by_id), indexes


@dataclass(frozen=True)
class Events:
    """A batch of interactions (`lines`, of dtype INTERACTION_LINE), erasures and item changes."""

    user_ids: list[str] = field(default_factory=list)
    item_ids: list[str] = field(default_factory=list)
    lines: Array = field(default_factory=lambda: np.empty(0, INTERACTION_LINE))
    erasures: list[Erasure] = field(default_factory=list)
    item_changes: list[ItemChange] = field(default_factory=list)
    # The user ids that `normalize_user_ids` has replaced. An erasure marker of format 1 may be a hash of one.
    original_user_ids: list[str] = field(default_factory=list)

    @classmethod
    def from_lines(
        cls,
        user_ids: Sequence[str],
        item_ids: Sequence[str],
        times: Array,
        event_types: Array | EventType = EventType.PURCHASE,
    ) -> Events:
        """Return a batch from parallel arrays. A single value of `event_types` applies to every line."""
        distinct_user_ids, users = _factorize_ids(user_ids)
        distinct_item_ids, items = _factorize_ids(item_ids)
        lines = np.zeros(len(times), INTERACTION_LINE)
        lines["user"] = users
        lines["item"] = items
        lines["time"] = times
        lines["event_type"] = event_types
        return cls(distinct_user_ids, distinct_item_ids, lines)

    def __len__(self) -> int:
        return len(self.lines) + len(self.erasures) + len(self.item_changes)

    def normalize_user_ids(self) -> Events:
        """Return a batch in which every user id has its canonical spelling."""
        given_ids = self.user_ids + [erasure.user_id for erasure in self.erasures]
        if "@" not in "".join(given_ids):
            return self
        user_ids, users = _factorize_ids(list(map(normalize_user_id, self.user_ids)))
        lines = self.lines.copy()
        lines["user"] = users[lines["user"]]
        return replace(
            self,
            user_ids=user_ids,
            lines=lines,
            erasures=[Erasure(normalize_user_id(user_id), time) for user_id, time in self.erasures],
            original_user_ids=[user_id for user_id in given_ids if normalize_user_id(user_id) != user_id],
        )

    def get_latest_purchase_time(self) -> int:
        """Return the time of the latest purchase, or MIN_TIME if there is none."""
        is_purchase = self.lines["event_type"] == EventType.PURCHASE
        return int(self.lines["time"].max(initial=MIN_TIME, where=is_purchase))

    def drop_lines_after(self, time: int) -> Events:
        """Return a batch without the interactions that are later than `time`."""
        return replace(self, lines=self.lines[self.lines["time"] <= time])
