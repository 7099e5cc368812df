"""The personalized signals: votes of the user's neighbours, and co-purchases (pairs) of the user's items."""

from typing import NamedTuple

import numpy as np

from recommender.blend.accumulator import (
    MAX_CAUSES,
    SUMS_PER_SLOT,
    SparseAccumulator,
    clear_slots,
    encode_contribution_key,
    get_or_assign_slot,
)
from recommender.blend.active_time import compute_age
from recommender.blend.approximate_top_k import ApproximateTopK
from recommender.blend.item_blocks import LAUNCH_GROUP_MASK, MAX_ITEM_SLOT
from recommender.blend.neighbours import MAX_HISTORY_ITEMS, compute_recency_weight
from recommender.blend.popularity import PopularityRankings
from recommender.blend.timeline_slices import (
    TimelineSlices,
    find_lower_bounds,
    prefetch_referenced_rows,
    prefetch_upcoming_slice,
    slice_until_now,
    slice_whole_timelines,
)
from recommender.blend.timelines import HASH_BITS, MIN_TIMELINE_TIME, Timelines, get_time
from recommender.index.interactions import make_sort_key
from recommender.index.time_groups import TimeGroups, find_time_group
from recommender.native.arrays import Array
from recommender.native.intrinsics import ACCUMULATOR_ROW_WIDTH, accumulate_row, prefetch
from recommender.native.jit import int64, jit_fastmath, jit_inline

# The columns of the `votes` accumulator. Each sums over the voters' purchases of an item.
_VOTE_SIGNAL_NAMES = (
    "rated_votes",  # similarity * the rating table's entry
    "decayed_votes",  # similarity, decayed by the purchase's age
    "nearest_votes",  # similarity ** 4
)
# The columns of the `pairs` accumulator. Each sums over an item's co-purchases with the user's items.
_PAIR_SIGNAL_NAMES = (
    "all_pairs",  # independent of time
    "recent_pairs",  # weighted by the recency of the user's item, and by the delay within the pair
    "next_pairs",  # weighted by that recency, and only if the item was bought second
)
SIGNAL_NAMES = _VOTE_SIGNAL_NAMES + _PAIR_SIGNAL_NAMES
SIGNAL_COUNT = len(SIGNAL_NAMES)
VOTE_SIGNAL_COUNT = len(_VOTE_SIGNAL_NAMES)

# These bound the work per list, independently of the numbers of users and items.
MAX_VOTERS = 1000
_MAX_VOTES = 52_000
_MAX_VOTES_PER_VOTER = 72
_MAX_PAIR_ITEMS = 64
_MAX_PAIR_BUYERS = 512
_MAX_PAIR_BUYERS_PER_ITEM = 200
_PAIR_RADIUS = 12  # positions in a buyer's timeline
_PAIR_SLICE_LENGTH = 2 * _PAIR_RADIUS + 1
# Includes slot 0, and the extra entry that `get_or_assign_slot` writes.
SIGNAL_SLOT_COUNT = _MAX_VOTES + _MAX_PAIR_BUYERS * _PAIR_SLICE_LENGTH + 2

_PAIR_BUYER_SMOOTHING = 10
_PAIR_RECENCY_EXPONENT = np.float32(0.7)
_MIN_DELAY_WEIGHT = np.float32(0.1)
_ZERO = np.float32(0)

assert len(_VOTE_SIGNAL_NAMES) == len(_PAIR_SIGNAL_NAMES) == SUMS_PER_SLOT, "each sum must be one signal"
assert SIGNAL_SLOT_COUNT - 1 <= MAX_ITEM_SLOT, "a slot must fit an item's `slot` field"
assert max(MAX_VOTERS, _MAX_PAIR_ITEMS) <= MAX_CAUSES, "a cause index must fit a contribution key"
assert _MAX_PAIR_ITEMS <= MAX_HISTORY_ITEMS, "pairs read the sales of `history_items`"
assert _MAX_PAIR_BUYERS <= MAX_VOTERS, "the paired buyers reuse the voters' slices"


class SignalBuffers(NamedTuple):
    """Scratch buffers for the signals of one list. The two accumulators share their slots."""

    slot_items: Array  # by slot: the item
    votes: SparseAccumulator
    pairs: SparseAccumulator
    slices: TimelineSlices  # of the voters' timelines, then of the paired buyers'
    history_offsets: Array  # by paired buyer: the offset of the shared item from the end of the history
    ratings: Array  # by launch group: one voter's weighted ratings in one purchase group

    @classmethod
    def allocate(cls) -> SignalBuffers:
        """Return zeroed buffers at their maximum size."""
        return cls(
            slot_items=np.zeros(SIGNAL_SLOT_COUNT, np.uint32),
            votes=SparseAccumulator.allocate(SIGNAL_SLOT_COUNT),
            pairs=SparseAccumulator.allocate(SIGNAL_SLOT_COUNT),
            slices=TimelineSlices.allocate(MAX_VOTERS),
            history_offsets=np.zeros(_MAX_PAIR_BUYERS + 1, np.uint32),
            ratings=np.zeros(LAUNCH_GROUP_MASK + 1, np.float32),
        )


@jit_inline
def get_signal(signals: SignalBuffers, slot: int, signal: int) -> np.float32:
    """Return the sum in `slot` of `signal`, an index into SIGNAL_NAMES."""
    offset = slot * ACCUMULATOR_ROW_WIDTH + signal
    if signal < VOTE_SIGNAL_COUNT:
        return np.float32(signals.votes.sums[np.uint64(offset)])
    return np.float32(signals.pairs.sums[np.uint64(offset - VOTE_SIGNAL_COUNT)])


@jit_inline
def clear_signals(signals: SignalBuffers, item_state: Array, slot_count: int) -> None:
    """Zero the first `slot_count` slots, and unassign them in `item_state`."""
    for slot in range(1, slot_count):
        item_state[signals.slot_items[slot]].slot = 0
    clear_slots(signals.votes, slot_count)
    clear_slots(signals.pairs, slot_count)


@jit_fastmath
def accumulate_votes(
    time_groups: TimeGroups,
    timelines: Timelines,
    popularity: PopularityRankings,
    signals: SignalBuffers,
    voters: ApproximateTopK,
    voter_count: int,
) -> int:
    """Add the latest purchases of `voter_count` `voters` to `signals.votes`, and return the slot count."""
    state = popularity.state[0]
    sales = timelines.by_user.data
    slices = signals.slices
    item_state = popularity.blocks.item_state
    slot_items = signals.slot_items
    sums = signals.votes.sums
    ratings = signals.ratings
    half_life = np.float32(state.time_scale / 2)
    slot_count = np.uint64(1)
    max_similarity = _ZERO
    for voter_index in range(voter_count):
        max_similarity = max(max_similarity, voters.values[voter_index])
        slices.keys[voter_index] = voters.indexes[voter_index]
    slice_until_now(timelines.by_user, state, slices, voter_count)
    votes_per_voter = min(_MAX_VOTES // max(voter_count, 1), _MAX_VOTES_PER_VOTER)
    for voter_index in range(voter_count):
        min_start = slices.ends[voter_index] - votes_per_voter
        slices.starts[voter_index] = max(slices.starts[voter_index], min_start)
    prefetch_referenced_rows(sales, slices, voter_count, votes_per_voter, item_state)
    for voter_index in range(voter_count):
        similarity = voters.values[voter_index] / max_similarity
        prefetch_start = prefetch_upcoming_slice(sales, slices, voter_index)
        nearest_vote = similarity * similarity * similarity * similarity
        contribution_key = encode_contribution_key(similarity, voter_index)
        purchases = sales[slices.starts[voter_index] : slices.ends[voter_index]]
        # Ages omit the quiet gaps since the voter's last purchase, which takes one lookup for each voter.
        last_time = get_time(purchases[len(purchases) - 1])
        now = last_time + compute_age(state, last_time)
        group_end_time = MIN_TIMELINE_TIME
        for position in range(len(purchases)):
            prefetch(sales, prefetch_start + position)
            item = purchases[position].other_index
            time = get_time(purchases[position])
            if time > group_end_time:
                group, group_end_time = _find_purchase_group(time_groups.purchase_boundaries, time, now)
                for launch_group in range(len(time_groups.rating_table)):
                    rating = np.float32(time_groups.rating_table[launch_group, group])
                    ratings[launch_group] = similarity * rating
            decayed_vote = similarity * half_life / (half_life + np.float32(now - time))
            slot, slot_count = get_or_assign_slot(
                np.uint64(item_state[item].slot), item, slot_items, slot_count
            )
            item_state[item].slot = slot
            rated_vote = ratings[item_state[item].flags & LAUNCH_GROUP_MASK]
            accumulate_row(sums, slot, (rated_vote, decayed_vote, nearest_vote), contribution_key)
    return int64(slot_count)


@jit_fastmath
def accumulate_pairs(
    timelines: Timelines,
    popularity: PopularityRankings,
    signals: SignalBuffers,
    user: int,
    history: Array,
    history_items: TimelineSlices,
    initial_slot_count: int,
) -> int:
    """Add to `signals.pairs` what other buyers of `history_items` bought just before and after them.

    New slots are assigned from `initial_slot_count`. Return the new slot count.
    """
    state = popularity.state[0]
    sales = timelines.by_user.data
    slices = signals.slices
    slice_count = _slice_pair_buyers(timelines, signals, user, history, history_items)
    time_scale = np.float32(state.time_scale)
    item_state = popularity.blocks.item_state
    prefetch_referenced_rows(sales, slices, slice_count, int64(_PAIR_SLICE_LENGTH), item_state)
    slot_items = signals.slot_items
    sums = signals.pairs.sums
    slot_count = np.uint64(initial_slot_count)
    history_offset = -1
    base_weight = _ZERO
    recency_weight = _ZERO
    history_item = np.uint32(0)
    now = state.now
    for slice_index in range(slice_count):
        if history_offset != signals.history_offsets[slice_index]:
            history_offset = int64(signals.history_offsets[slice_index])
            history_item = history_items.keys[history_offset]
            signals.pairs.causes[history_offset] = history_item
            buyer_count = _count_pair_buyers(history, history_items, history_offset)
            base_weight = np.float32(1 / (buyer_count + _PAIR_BUYER_SMOOTHING))
            recency = compute_recency_weight(state, history, history_offset)
            recency_weight = base_weight * recency**_PAIR_RECENCY_EXPONENT
        purchases = sales[slices.starts[slice_index] : slices.ends[slice_index]]
        prefetch_start = prefetch_upcoming_slice(sales, slices, slice_index)
        anchor_time = slices.search_keys[slice_index] >> HASH_BITS  # when the buyer bought `history_item`
        for position in range(len(purchases)):
            prefetch(sales, prefetch_start + position)
            item = purchases[position].other_index
            time = get_time(purchases[position])
            if time > now:
                break
            if item != history_item:
                delay = np.float32(time - anchor_time)
                delay_weight = (
                    recency_weight * time_scale / (time_scale + abs(delay))
                    + recency_weight * _MIN_DELAY_WEIGHT
                )
                slot, slot_count = get_or_assign_slot(
                    np.uint64(item_state[item].slot), item, slot_items, slot_count
                )
                item_state[item].slot = slot
                # `delay` is an integer, so clamping gives 0 or 1 without a branch.
                is_later = min(max(delay, _ZERO), np.float32(1))
                contributions = (base_weight, delay_weight, recency_weight * is_later)
                contribution_key = encode_contribution_key(delay_weight, history_offset)
                accumulate_row(sums, slot, contributions, contribution_key)
    return int64(slot_count)


@jit_inline
def _slice_pair_buyers(
    timelines: Timelines, signals: SignalBuffers, user: int, history: Array, history_items: TimelineSlices
) -> int:
    """Slice each other buyer's timeline around their purchase of a history item. Return the slice count."""
    sales = timelines.by_item.data
    slices = signals.slices
    slice_count = np.uint64(0)
    for history_offset in range(min(len(history), _MAX_PAIR_ITEMS)):
        # The low bits of the sort key are the item's hash; `make_sort_key` ignores the others.
        item_hash = history[len(history) - 1 - history_offset].sort_key
        end = history_items.ends[history_offset]
        latest_sales = sales[end - _count_pair_buyers(history, history_items, history_offset) : end]
        for position in range(len(latest_sales)):
            slices.keys[slice_count] = latest_sales[position].other_index
            signals.history_offsets[slice_count] = history_offset
            slices.search_keys[slice_count] = make_sort_key(get_time(latest_sales[position]), item_hash)
            slice_count += np.uint64(latest_sales[position].other_index != user)
    slice_whole_timelines(timelines.by_user, slices, int64(slice_count))
    find_lower_bounds(timelines.by_user.data, slices, int64(slice_count))
    for slice_index in range(int64(slice_count)):
        anchor = slices.lower_bounds[slice_index]
        slices.starts[slice_index] = max(slices.starts[slice_index], anchor - _PAIR_RADIUS)
        slices.ends[slice_index] = min(slices.ends[slice_index], anchor + _PAIR_RADIUS + 1)
    return int64(slice_count)


@jit_inline
def _count_pair_buyers(history: Array, history_items: TimelineSlices, history_offset: int) -> int:
    """Return how many of the latest sales of the item at `history_offset` are searched for pairs."""
    budget_per_item = _MAX_PAIR_BUYERS // min(len(history), _MAX_PAIR_ITEMS)
    sale_count = history_items.ends[history_offset] - history_items.starts[history_offset]
    return int64(min(sale_count, budget_per_item, _MAX_PAIR_BUYERS_PER_ITEM))


@jit_inline
def _find_purchase_group(boundaries: Array, time: int, now: int) -> tuple[int, int]:
    """Return the group of a purchase at `time`, and the latest purchase time in that group at `now`."""
    group, _ = find_time_group(boundaries, time, now)
    end_time = now if group == len(boundaries) else now - boundaries[len(boundaries) - 1 - group]
    return group, end_time
