"""Each user's interactions, and the sales and returned items that derive from them."""

from typing import NamedTuple

import numpy as np

from recommender.events import DETAIL_FIELDS, INTERACTION_LINE, MAX_TIME, EventType
from recommender.native.arrays import Array, Record
from recommender.native.jit import gil_kernel, int64, jit_inline, jit_view
from recommender.structures.merge_sort import create_merge_sort
from recommender.structures.ragged_array import RaggedArray, get_entries
from recommender.structures.vocabulary import IdStrings, Vocabulary, is_id_less

# A sort key is a time in milliseconds, followed by the low HASH_BITS bits of an id's hash. The hash bits
# break most ties on time, so that id strings are seldom compared.
HASH_BITS = 15
MAX_SORT_KEY_TIME = 2 ** (63 - HASH_BITS) - 1  # the maximum absolute time, which is past the year 10,000

# A purchase that is not cancelled or fully refunded. `other_index` is the item in a user's list, and the
# user in an item's list.
SALE = np.dtype([("sort_key", "i8"), ("other_index", "u4")])
# An interaction of any EventType, with the details of an INTERACTION_LINE.
INTERACTION = np.dtype([("sort_key", "i8"), *DETAIL_FIELDS, ("item", "u4"), ("event_type", "u1")])


class Interactions(NamedTuple):
    """Three lists for each user. `sales` and `records` are ordered by `is_interaction_after`.

    To save memory, `records` is empty for a user who has only purchases without details, since their `sales`
    say the same. `records` and `returned_items` have no lists at all until some user needs one.
    """

    sales: RaggedArray  # SALE records, which `blend` also uses as its user timelines
    records: RaggedArray  # all of the user's INTERACTION records
    returned_items: RaggedArray  # uint32: the items that the user has returned and not bought since
    item_ids: IdStrings

    @classmethod
    def empty(cls) -> Interactions:
        """Return an instance with no users."""
        return cls(
            sales=RaggedArray.empty(SALE),
            records=RaggedArray.empty(INTERACTION),
            returned_items=RaggedArray.empty(np.dtype(np.uint32)),
            item_ids=Vocabulary().id_strings,
        )

    @property
    def has_records(self) -> bool:
        """Whether `records` and `returned_items` have a list for each user."""
        return len(self.records.spans) > 0

    def ensure_user_count(self, count: int) -> Interactions:
        """Return an instance with lists for at least `count` users."""
        interactions = self._replace(sales=self.sales.ensure_list_count(count))
        return interactions.allocate_record_lists() if self.has_records else interactions

    def allocate_record_lists(self) -> Interactions:
        """Return an instance in which `has_records` is true."""
        user_count = len(self.sales.spans)
        return self._replace(
            records=self.records.ensure_list_count(user_count),
            returned_items=self.returned_items.ensure_list_count(user_count),
        )

    def get_lengths(self, users: Array | slice) -> Array:
        """Return the interaction count of each of `users`."""
        lengths = self.sales.get_lengths(users)
        if self.has_records:
            lengths = np.maximum(lengths, self.records.get_lengths(users))
        return lengths

    def gather(self, users: Array) -> tuple[Array, Array]:
        """Return the concatenated INTERACTION_LINE records of `users`, and each user's count."""
        lengths = self.get_lengths(users).astype(np.int64)
        lines = np.empty(lengths.sum(), INTERACTION_LINE)
        scratch = np.empty(lengths.max(initial=0), INTERACTION)
        _gather_lines(self, users.astype(np.int64), scratch, lines)
        return lines, lengths


@jit_inline
def make_sort_key(time: int, id_hash: int) -> int:
    """Return the sort key for `time`, in milliseconds, and `id_hash`, the hash of the item's or user's id."""
    return int64((time << HASH_BITS) | (id_hash & (2**HASH_BITS - 1)))


@jit_inline
def get_time(record: Record) -> int:
    """Return the time, in milliseconds, of a SALE or INTERACTION `record`."""
    return int64(record.sort_key >> HASH_BITS)


@jit_inline
def is_sale_after(
    left_key: int, left_item: int, right_key: int, right_item: int, item_ids: IdStrings
) -> bool:
    """Return True if the left sort key and item follow the right ones."""
    if left_key != right_key:
        return bool(left_key > right_key)
    # Compare ids, because indexes depend on the order of arrival.
    return left_item != right_item and is_id_less(item_ids, int64(right_item), int64(left_item))


@jit_inline
def is_interaction_after(left: Record, right: Record, item_ids: IdStrings) -> bool:
    """Return True if `left` follows `right` by sort key, then by item id, event type and details."""
    if left.sort_key != right.sort_key or left.item != right.item:
        return is_sale_after(left.sort_key, left.item, right.sort_key, right.item, item_ids)
    if left.event_type != right.event_type:
        return bool(left.event_type > right.event_type)
    if left.order_hash != right.order_hash:
        return bool(left.order_hash > right.order_hash)
    if left.quantity != right.quantity:
        return bool(left.quantity > right.quantity)
    if left.value == 0 or right.value == 0:  # A record without details precedes one with a negative value.
        return bool(left.value != 0)
    return bool(left.value > right.value)


sort_interactions = create_merge_sort(is_interaction_after)


@jit_inline
def copy_details(source: Record, target: Record) -> None:
    """Copy the item, event type and DETAIL_FIELDS between INTERACTION or INTERACTION_LINE records."""
    target.item = source.item
    target.event_type = source.event_type
    target.order_hash = source.order_hash
    target.value = source.value
    target.quantity = source.quantity
    target.lead_ms = source.lead_ms


@jit_inline
def count_records(interactions: Interactions, user: int) -> int:
    """Return the length of the `records` list of `user`."""
    return int64(interactions.records.spans[user].length if len(interactions.records.spans) else 0)


@jit_inline
def count_interactions(interactions: Interactions, user: int) -> int:
    """Return the count of all interactions of `user`."""
    return max(int64(interactions.sales.spans[user].length), count_records(interactions, user))


@jit_view
def get_returned_items(interactions: Interactions, user: int) -> Array:
    """Return a view of the returned items of `user`, who may be UNKNOWN."""
    returned_items = interactions.returned_items
    has_list = 0 <= user < len(returned_items.spans)
    return get_entries(returned_items, user) if has_list else returned_items.data[:0]


@jit_inline
def get_oldest_time(interactions: Interactions, user: int) -> int:
    """Return the time of the first interaction of `user`, or MAX_TIME if there is none."""
    if count_records(interactions, user):
        return get_time(get_entries(interactions.records, user)[0])
    if interactions.sales.spans[user].length:
        return get_time(get_entries(interactions.sales, user)[0])
    return MAX_TIME


@jit_inline
def unpack_interactions(interactions: Interactions, user: int, output: Array) -> int:
    """Write all INTERACTION records of `user` to `output`, in order, and return their count."""
    if count_records(interactions, user):
        records = get_entries(interactions.records, user)
        for index in range(len(records)):
            output[index] = records[index]
        return len(records)
    sales = get_entries(interactions.sales, user)
    for index in range(len(sales)):
        record = output[index]
        record.sort_key = sales[index].sort_key
        record.item = sales[index].other_index
        record.event_type = EventType.PURCHASE.value
        record.order_hash = 0
        record.value = 0
        record.quantity = 0
        record.lead_ms = 0
    return len(sales)


@gil_kernel
def _gather_lines(interactions: Interactions, users: Array, scratch: Array, lines: Array) -> None:
    line_count = 0
    for position in range(len(users)):
        for index in range(unpack_interactions(interactions, users[position], scratch)):
            line = lines[line_count]
            line.user = users[position]
            line.time = get_time(scratch[index])
            copy_details(scratch[index], line)
            line_count += 1
