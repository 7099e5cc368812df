"""The record dtypes and arrays that hold the index's state. Times are Unix milliseconds."""

from typing import NamedTuple

import numpy as np

from recommender.events import MAX_TIME, MIN_TIME
from recommender.index.interactions import Interactions
from recommender.index.time_groups import TimeGroups
from recommender.native.arrays import Array, Record, ensure_capacity
from recommender.native.jit import jit_inline
from recommender.structures.ragged_array import RaggedArray
from recommender.structures.timer_tree import TimerTree
from recommender.structures.vocabulary import UNKNOWN

# One item in a user's row.
ROW_ENTRY = np.dtype(
    [
        ("item", "u4"),
        ("buyer_position", "u2"),  # the low 16 bits of the user's index in the item's buyer list
        ("group", "u1"),  # the purchase group of the user's latest sale of the item
    ]
)
# One user in an item's buyer list. `group` equals that of the matching ROW_ENTRY.
BUYER = np.dtype([("user", "u4"), ("group", "u1")])
# A sale that was added, or removed if `added` is False.
SALE_CHANGE = np.dtype([("user", "u4"), ("item", "u4"), ("time", "i8"), ("added", "?")])

USERS_PER_BLOCK = 16
USER = np.dtype(
    [
        ("row_changed", "?"),  # The user is in `changed_rows`.
        ("recounted", "?"),  # scratch flag of `recount_items`
    ]
)
ITEM = np.dtype(
    [
        ("launched_at", "i8"),  # from the catalogue, or MAX_TIME
        ("launch_time", "i8"),  # `launched_at` if it is set, or else `first_sale_time`
        ("first_sale_time", "i8"),
        ("last_sale_time", "i8"),
        ("decayed_at", "i8"),  # the time of the latest sale at or before the trend time
        ("decayed_count", "f8"),  # the sales up to `decayed_at`, decayed to that time
        ("trend", "f8"),  # the log of `decayed_count`, at most `buyer_count`, decayed to time 0
        ("future_sale_count", "i4"),  # sales after the trend time
        ("buyer_count", "i4"),  # distinct buyers, which bounds the decayed sales
        ("first_category", "u4"),  # a hash, or 0 for none
        ("last_category", "u4"),  # a hash, or 0 for none
        ("group", "u1"),  # the launch group
        ("offered", "?"),  # available and recommendable
        ("eligible", "?"),  # offered and launched
        ("known", "?"),  # launched or bought, and so counted in the denominator of a row's mean
        ("needs_recount", "?"),  # The item is in `items_to_recount`.
    ],
    align=True,
)
COUNTERS = np.dtype(
    [
        ("revision", "i8"),  # See `Index.revision`.
        ("known_item_count", "i8"),
        ("changed_row_count", "i8"),  # the used length of `changed_rows`
        ("recount_item_count", "i8"),  # the used length of `items_to_recount`
        ("trend_time", "i8"),  # divides the items' past sales from their future sales; see `trend_time.py`
        ("latest_buyer", "i8"),  # a user with the shop's last sale, or UNKNOWN
        ("latest_buyer_time", "i8"),
        ("second_buyer_time", "i8"),  # the time of the last sale to any other user, or MIN_TIME
        ("sole_buyer", "i8"),  # `latest_buyer` while `trend_time` is behind the stream time, or else UNKNOWN
    ]
)


def _create_default_item() -> Array:
    """Return the ITEM record of an item with no sales and no catalogue fields."""
    item = np.zeros((), ITEM)
    item["launched_at"] = MAX_TIME
    item["launch_time"] = MAX_TIME
    item["first_sale_time"] = MAX_TIME
    item["last_sale_time"] = MIN_TIME
    item["decayed_at"] = MIN_TIME
    item["trend"] = -np.inf
    item["offered"] = True
    return item


_DEFAULT_ITEM = _create_default_item()


class IndexArrays(NamedTuple):
    """The state of an `Index` as one kernel argument. Arrays may be longer than the user or item count."""

    time_groups: TimeGroups
    counters: Array  # one COUNTERS record

    users: Array  # USER records
    interactions: Interactions
    oldest_times: Array  # by block of USERS_PER_BLOCK users: a lower bound on their interaction times
    rows: RaggedArray  # by user: ROW_ENTRY records, ordered by item
    rating_sums: Array  # by user, in the units of `time_groups.rating_table`
    squared_norms: Array  # by user: the sum of squared ratings, in those units
    user_timers: TimerTree
    changed_rows: Array  # the users whose `row_changed` is set

    items: Array  # ITEM records
    buyers: RaggedArray  # by item: BUYER records, unordered
    item_timers: TimerTree
    items_to_recount: Array  # the items whose `needs_recount` is set
    item_marks: Array  # by item: scratch space, all zero between uses
    scratch_row: Array  # for sorting a row

    @classmethod
    def empty(cls, time_groups: TimeGroups) -> IndexArrays:
        """Return arrays with no users or items, which are rated by `time_groups`."""
        counters = np.zeros(1, COUNTERS)
        counters[["trend_time", "latest_buyer_time", "second_buyer_time"]] = MIN_TIME
        counters[["latest_buyer", "sole_buyer"]] = UNKNOWN
        return cls(
            time_groups=time_groups,
            counters=counters,
            users=np.zeros(0, USER),
            interactions=Interactions.empty(),
            oldest_times=np.zeros(0, np.int64),
            rows=RaggedArray.empty(ROW_ENTRY),
            rating_sums=np.zeros(0),
            squared_norms=np.zeros(0),
            user_timers=TimerTree.empty(),
            changed_rows=np.zeros(0, np.uint32),
            items=np.zeros(0, ITEM),
            buyers=RaggedArray.empty(BUYER),
            item_timers=TimerTree.empty(),
            items_to_recount=np.zeros(0, np.uint32),
            item_marks=np.zeros(0, np.int32),
            scratch_row=np.zeros(0, ROW_ENTRY),
        )

    def ensure_user_count(self, count: int) -> IndexArrays:
        """Return arrays with capacity for at least `count` users."""
        if count <= len(self.users):
            return self
        users = ensure_capacity(self.users, count)
        return self._replace(
            users=users,
            interactions=self.interactions.ensure_user_count(len(users)),
            oldest_times=ensure_capacity(self.oldest_times, len(users) // USERS_PER_BLOCK + 1, MAX_TIME),
            rows=self.rows.ensure_list_count(len(users)),
            rating_sums=ensure_capacity(self.rating_sums, len(users)),
            squared_norms=ensure_capacity(self.squared_norms, len(users)),
            user_timers=self.user_timers.ensure_key_count(len(users)),
            changed_rows=ensure_capacity(self.changed_rows, len(users)),
        )

    def ensure_item_count(self, count: int) -> IndexArrays:
        """Return arrays with capacity for at least `count` items."""
        if count <= len(self.items):
            return self
        items = ensure_capacity(self.items, count, _DEFAULT_ITEM)
        return self._replace(
            items=items,
            buyers=self.buyers.ensure_list_count(len(items)),
            item_timers=self.item_timers.ensure_key_count(len(items)),
            items_to_recount=ensure_capacity(self.items_to_recount, len(items)),
            item_marks=ensure_capacity(self.item_marks, len(items)),
            scratch_row=ensure_capacity(self.scratch_row, len(items)),
        )


@jit_inline
def get_rating(arrays: IndexArrays, item: int, purchase_group: int) -> float:
    """Return the rating of a purchase of `item` in `purchase_group`, in the rating table's units."""
    return float(arrays.time_groups.rating_table[arrays.items[item].group, purchase_group])


@jit_inline
def is_eligible_at(item_record: Record, launch_time: int, time: int) -> bool:
    """Return whether an item that launches at `launch_time` may be listed at `time`."""
    return bool(item_record.offered and launch_time <= time)
