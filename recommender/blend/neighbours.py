"""Find a user's voters (nearest neighbours) among the latest buyers of the user's latest items.

Similarity is a weighted overlap, in which rare and recently bought items weigh more.
"""

from typing import NamedTuple

import numpy as np

from recommender.blend.accumulator import (
    KEY_COLUMN,
    MAX_CAUSES,
    SparseAccumulator,
    clear_slots,
    encode_contribution_key,
    get_cause,
    get_or_assign_slot,
)
from recommender.blend.active_time import compute_age
from recommender.blend.approximate_top_k import ApproximateTopK, select_largest
from recommender.blend.timeline_slices import (
    PREFETCH_DISTANCE,
    TimelineSlices,
    prefetch_referenced_rows,
    slice_until_now,
)
from recommender.blend.timelines import MIN_TIMELINE_TIME, Timelines, get_time
from recommender.native.arrays import Array, Record, ensure_capacity
from recommender.native.intrinsics import ACCUMULATOR_ROW_WIDTH, accumulate_row, prefetch
from recommender.native.jit import int64, jit_fastmath, jit_inline
from recommender.structures.vocabulary import UNKNOWN

# These bound the work per list, independently of the numbers of users and items.
MAX_HISTORY_ITEMS = 192
_MAX_BUYERS = 9000
_MAX_BUYERS_PER_ITEM = 400
_SLOT_COUNT = _MAX_BUYERS + 2  # including slot 0, and the extra entry that `get_or_assign_slot` writes

# An item's weight, and a neighbour's similarity, are multiplied by (count + _COUNT_SMOOTHING) ** exponent.
_COUNT_SMOOTHING = 3
_SALE_COUNT_EXPONENT = np.float32(-0.1)
_PURCHASE_COUNT_EXPONENT = np.float32(-0.6)
_MAX_OVERLAP_PER_ITEM = 3  # in multiples of a neighbour's largest single contribution
_ITEM_PREFETCH_DISTANCE = 2
_ZERO = np.float32(0)

# In one record the fields cost a single cache miss.
_USER_STATE_DTYPE = np.dtype([("slot", "u2"), ("purchase_count", "u2")])
_MAX_PURCHASE_COUNT = np.iinfo(_USER_STATE_DTYPE["purchase_count"]).max

assert np.iinfo(_USER_STATE_DTYPE["slot"]).max >= _SLOT_COUNT - 1, "a slot must fit a user's `slot` field"
assert MAX_HISTORY_ITEMS <= MAX_CAUSES, "a history offset must fit a contribution key"
assert _ITEM_PREFETCH_DISTANCE <= PREFETCH_DISTANCE, "prefetching must stay within the padding of the slices"


class NeighbourState(NamedTuple):
    """Per-user purchase counts, and the scratch buffers and output of `find_voters`."""

    user_state: Array  # by user; slots are zero between lists
    count_cutoff: Array  # one time in ms: `purchase_count` covers only earlier purchases
    slot_users: Array  # by slot: the user
    overlaps: SparseAccumulator
    damping: Array  # by purchase count: the factor of a neighbour's similarity
    voters: ApproximateTopK

    @classmethod
    def allocate(cls) -> NeighbourState:
        """Return state for no users."""
        purchase_counts = np.arange(_MAX_PURCHASE_COUNT + 1, dtype=np.float32)
        return cls(
            user_state=np.zeros(0, _USER_STATE_DTYPE),
            count_cutoff=np.array([-MIN_TIMELINE_TIME]),
            slot_users=np.zeros(_SLOT_COUNT, np.uint32),
            overlaps=SparseAccumulator.allocate(_SLOT_COUNT),
            damping=(purchase_counts + _COUNT_SMOOTHING) ** _PURCHASE_COUNT_EXPONENT,
            voters=ApproximateTopK.allocate(_SLOT_COUNT),
        )

    def ensure_user_capacity(self, user_count: int) -> NeighbourState:
        """Return this state with capacity for at least `user_count` users."""
        return self._replace(user_state=ensure_capacity(self.user_state, user_count))


@jit_inline
def slice_history_items(
    timelines: Timelines, state: Record, history: Array, history_items: TimelineSlices
) -> None:
    """Set `history_items` to the sales until `state.now` of the latest items of `history`, newest first."""
    item_count = min(len(history), MAX_HISTORY_ITEMS)
    for history_offset in range(item_count):
        history_items.keys[history_offset] = history[len(history) - 1 - history_offset].other_index
    slice_until_now(timelines.by_item, state, history_items, item_count)


@jit_fastmath
def find_voters(
    sales: Array,
    state: Record,
    neighbour_state: NeighbourState,
    user: int,
    history: Array,
    history_items: TimelineSlices,
    max_voters: int,
    causes: Array,
) -> int:
    """Write up to `max_voters` users and similarities to `neighbour_state.voters`, and return their number.

    `history_items` indexes `sales`. For each voter, `causes` receives the item of `history` that contributes
    most to the similarity.
    """
    user_state = neighbour_state.user_state
    slot_users = neighbour_state.slot_users
    overlaps = neighbour_state.overlaps
    sums = overlaps.sums
    slot_count = np.uint64(1)
    item_count = min(len(history), MAX_HISTORY_ITEMS)
    buyers_per_item = min(_MAX_BUYERS // max(item_count, 1), _MAX_BUYERS_PER_ITEM)
    prefetch_referenced_rows(sales, history_items, item_count, buyers_per_item, user_state)
    for history_offset in range(item_count):
        start = history_items.starts[history_offset]
        end = history_items.ends[history_offset]
        recency_weight = np.sqrt(np.sqrt(compute_recency_weight(state, history, history_offset)))
        weight = recency_weight * np.float32(end - start + _COUNT_SMOOTHING) ** _SALE_COUNT_EXPONENT
        overlaps.causes[history_offset] = history_items.keys[history_offset]
        contribution_key = encode_contribution_key(weight, history_offset)
        latest_sales = sales[max(start, end - buyers_per_item) : end]
        prefetch_offset = history_offset + _ITEM_PREFETCH_DISTANCE
        prefetch_start = max(
            history_items.starts[prefetch_offset], history_items.ends[prefetch_offset] - buyers_per_item
        )
        for position in range(len(latest_sales)):
            prefetch(sales, prefetch_start + position)
            buyer = latest_sales[position].other_index
            buyer_slot, slot_count = get_or_assign_slot(
                np.uint64(user_state[buyer].slot), buyer, slot_users, slot_count
            )
            user_state[buyer].slot = buyer_slot
            accumulate_row(sums, buyer_slot, (weight, _ZERO, _ZERO), contribution_key)

    # `indexes` holds slots during the selection, and users after it.
    indexes = neighbour_state.voters.indexes
    similarities = neighbour_state.voters.values
    for slot in range(int64(slot_count)):
        # The cap limits the similarity of a user who made most of one item's latest purchases.
        offset = slot * ACCUMULATOR_ROW_WIDTH
        similarities[slot] = min(
            sums[offset], sums[offset + KEY_COLUMN] * np.float32(_MAX_OVERLAP_PER_ITEM * item_count)
        )
        indexes[slot] = slot
    if user != UNKNOWN:
        similarities[user_state[user].slot] = 0
    for slot in range(1, int64(slot_count)):
        buyer_state = user_state[slot_users[slot]]
        similarities[slot] *= neighbour_state.damping[buyer_state.purchase_count]
        buyer_state.slot = 0
    voter_count = select_largest(neighbour_state.voters, int64(slot_count), max_voters)
    for voter_index in range(voter_count):
        voter_slot = indexes[voter_index]
        causes[voter_index] = get_cause(overlaps, int64(voter_slot))
        indexes[voter_index] = slot_users[voter_slot]
    clear_slots(overlaps, int64(slot_count))
    return voter_count


@jit_inline
def compute_recency_weight(state: Record, history: Array, history_offset: int) -> np.float32:
    """Return the age of the last purchase of `history` over the age of the one `history_offset` before it."""
    last_time = get_time(history[len(history) - 1])
    purchase_time = get_time(history[len(history) - 1 - history_offset])
    last_age = compute_age(state, last_time) + state.time_resolution
    purchase_age = compute_age(state, purchase_time) + state.time_resolution
    return np.float32(last_age / purchase_age)
