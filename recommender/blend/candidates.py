"""Candidate generation: select the few hundred items that the model scores for one user."""

import numpy as np

from recommender.blend.accumulator import compute_column_totals, zero_slot_sums
from recommender.blend.approximate_top_k import select_largest
from recommender.blend.context import (
    CANDIDATES_PER_POPULARITY_RANKING,
    MAX_REPEAT_CANDIDATES,
    MAX_SIGNAL_CANDIDATES,
    FeatureContext,
)
from recommender.blend.item_blocks import NOT_OFFERED
from recommender.blend.popularity import RISING, STEADY
from recommender.blend.signals import SIGNAL_COUNT, SIGNAL_SLOT_COUNT, VOTE_SIGNAL_COUNT
from recommender.blend.timelines import get_time
from recommender.native.arrays import Array
from recommender.native.intrinsics import ACCUMULATOR_ROW_WIDTH
from recommender.native.jit import int64, jit_fastmath, jit_inline

_MAX_REPEAT_HISTORY = 4096  # purchases
_REPEAT_DECAY_PER_BASKET = 0.8
_MIN_REPEAT_WEIGHT = 1e-3
_UNDECAYED_COUNT_WEIGHT = 0.1
_EXCLUDED_BIT = 1  # `is_excluded` as an integer

assert _MAX_REPEAT_HISTORY <= SIGNAL_SLOT_COUNT, "the items of the repeat history must fit `selection`"
assert SIGNAL_COUNT == 6, "`_score_signal_slots` is unrolled for 6 signals"


@jit_inline
def select_candidates(context: FeatureContext, history: Array, slot_count: int) -> int:
    """Write the candidates to `context.features.candidates.keys`, and return their number.

    `history` is the user's timeline, and `slot_count` the number of signal slots in use.
    Each candidate is marked `is_excluded`, so that it is selected only once.
    """
    candidate_count = 0
    if context.repeats:
        recent_history = history[max(0, len(history) - _MAX_REPEAT_HISTORY) :]
        candidate_count = _select_repeat_candidates(context, recent_history)
    _score_signal_slots(context, slot_count)
    candidate_count = _append_selection(context, slot_count, int64(MAX_SIGNAL_CANDIDATES), candidate_count)
    for ranking_index in range(RISING, STEADY + 1):
        candidate_count = _append_popular_items(context, ranking_index, candidate_count)
    return candidate_count


@jit_inline
def _select_repeat_candidates(context: FeatureContext, history: Array) -> int:
    """Fill `repeat_statistics` from `history`, select among its items, and return the candidate count."""
    features = context.features
    item_state = context.item_state
    item_count = int64(0)
    weight = 1.0
    for position in range(len(history) - 1, -1, -1):
        item = history[position].other_index
        time = get_time(history[position])
        if position + 1 < len(history) and time != get_time(history[position + 1]):
            weight = max(weight * _REPEAT_DECAY_PER_BASKET, _MIN_REPEAT_WEIGHT)
        statistics = features.repeat_statistics[item]
        if statistics.count == 0:
            statistics.last_time = time
            features.selection.indexes[item_count] = item
            item_count += not item_state[item].is_excluded and item_state[item].flags < NOT_OFFERED
        statistics.count = statistics.count + 1
        statistics.decayed_count = statistics.decayed_count + weight
        statistics.first_time = time
    for position in range(item_count):
        statistics = features.repeat_statistics[features.selection.indexes[position]]
        score = statistics.decayed_count + _UNDECAYED_COUNT_WEIGHT * statistics.count
        features.selection.values[position] = score
    return _append_selection(context, item_count, int64(MAX_REPEAT_CANDIDATES), int64(0))


@jit_fastmath
def _score_signal_slots(context: FeatureContext, slot_count: int) -> None:
    """Fill `selection` with each slot's item and the sum of its signal shares, or 0 if it is ineligible."""
    features = context.features
    slot_items = context.signals.slot_items
    votes = context.signals.votes.sums
    pairs = context.signals.pairs.sums
    # `value_bits` first holds each slot's ineligibility flags, then its score.
    value_bits = features.selection.value_bits
    for slot in range(1, slot_count):
        item_state = context.item_state[slot_items[slot]]
        value_bits[slot] = (item_state.flags & NOT_OFFERED) | item_state.is_excluded
    for slot in range(1, 0 if context.repeats else slot_count):
        if value_bits[slot] & _EXCLUDED_BIT:
            zero_slot_sums(context.signals.votes, slot)
            zero_slot_sums(context.signals.pairs, slot)
    compute_column_totals(context.signals.votes, slot_count, features.signal_totals[:VOTE_SIGNAL_COUNT])
    compute_column_totals(context.signals.pairs, slot_count, features.signal_totals[VOTE_SIGNAL_COUNT:])
    # Six variables instead of an array, so that they stay in registers.
    one = np.float32(1)
    totals = features.signal_totals
    rated_scale = one / totals[0]
    decayed_scale = one / totals[1]
    nearest_scale = one / totals[2]
    pair_scale = one / totals[3]
    recent_scale = one / totals[4]
    next_scale = one / totals[5]
    for slot in range(slot_count):
        offset = slot * ACCUMULATOR_ROW_WIDTH
        score = (
            votes[offset] * rated_scale
            + votes[offset + 1] * decayed_scale
            + votes[offset + 2] * nearest_scale
        )
        score += (
            pairs[offset] * pair_scale + pairs[offset + 1] * recent_scale + pairs[offset + 2] * next_scale
        )
        value_bits[slot] = np.float32(score).view(np.int32) & -np.int32(value_bits[slot] == 0)
    for slot in range(slot_count):
        features.selection.indexes[slot] = slot_items[slot]


@jit_inline
def _append_selection(
    context: FeatureContext, entry_count: int, target_count: int, candidate_count: int
) -> int:
    """Append the best `target_count` of `selection`'s `entry_count` items. Return the candidate count."""
    features = context.features
    selected_count = select_largest(features.selection, entry_count, target_count)
    for position in range(selected_count):
        item = features.selection.indexes[position]
        features.candidates.keys[candidate_count + position] = item
        context.item_state[item].is_excluded = True
    return candidate_count + selected_count


@jit_inline
def _append_popular_items(context: FeatureContext, ranking_index: int, candidate_count: int) -> int:
    """Append the first items of a popularity ranking that are not excluded. Return the candidate count."""
    popularity = context.popularity
    max_candidate_count = candidate_count + CANDIDATES_PER_POPULARITY_RANKING
    for rank in range(popularity.lengths[ranking_index]):
        if candidate_count == max_candidate_count:
            break
        item = np.uint32(popularity.top_items.indexes[ranking_index, rank])
        context.features.candidates.keys[candidate_count] = item
        candidate_count = candidate_count + (not context.item_state[item].is_excluded)
        context.item_state[item].is_excluded = True
    return candidate_count
