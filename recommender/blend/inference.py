"""Build lists from the model's probabilities, with a reason for each item and exposure for new launches."""

from typing import NamedTuple

import numpy as np

from recommender.blend.accumulator import get_cause
from recommender.blend.context import FeatureContext
from recommender.blend.features import compute_features, reset_scratch
from recommender.blend.model import Activations, predict_probabilities
from recommender.blend.popularity import (
    FAST_SALE_COUNT,
    UNSOLD,
    compute_sales_rate,
    count_sales_until_now,
    is_recent_launch,
)
from recommender.blend.signals import SIGNAL_COUNT, VOTE_SIGNAL_COUNT, get_signal
from recommender.index.index_arrays import IndexArrays
from recommender.native.arrays import Array, Record
from recommender.native.jit import int64, jit_inline, unchecked_kernel
from recommender.ranking.list_builder import ListBuilder, set_returned_item_exclusions
from recommender.ranking.result import Ranking, copy_top_k
from recommender.ranking.trending import TrendingCache, pad_with_trending
from recommender.reasons import BOUGHT_TOGETHER, BUY_AGAIN, NEIGHBOURS, NEW, TRENDING
from recommender.structures.ragged_array import get_entries
from recommender.structures.top_k import TopK, get_score_threshold, insert_candidate
from recommender.structures.vocabulary import UNKNOWN, IdStrings

# An unsold launch is shown to users whose hash is a multiple of the modulus. The first applies if one of
# the user's last _CATEGORY_HISTORY purchases shares a category with it.
_SAME_CATEGORY_MODULUS = 4
_OTHER_CATEGORY_MODULUS = 12
_CATEGORY_HISTORY = 16


class InferenceBuffers(NamedTuple):
    """The weights, id tables and scratch buffers that `rank_users` needs besides a `FeatureContext`."""

    weights: Array  # alias of `Model.averaged_weights`
    activations: Activations
    list_builder: ListBuilder
    trending: TrendingCache
    top_neighbours: TopK
    user_id_strings: IdStrings
    user_hashes: Array


@unchecked_kernel
def rank_users(
    index_arrays: IndexArrays,
    context: FeatureContext,
    buffers: InferenceBuffers,
    users: Array,
    history_override: Array,
    stream_time: int,
    ranking: Ranking,
) -> None:
    """Fill one row of `ranking` for each of `users`. A non-empty `history_override` is their timeline."""
    top_items = buffers.list_builder.top_items
    user_timelines = context.timelines.by_user
    for row in range(len(users)):
        user = users[row]
        uses_override = len(history_override) > 0 or user == UNKNOWN
        timeline = history_override if uses_override else get_entries(user_timelines, user)
        set_returned_item_exclusions(buffers.list_builder, index_arrays.interactions, user, np.True_)
        candidate_count, voter_count, slot_count = compute_features(context, user, timeline)
        predict_probabilities(buffers.weights, context.features, buffers.activations, candidate_count)
        scored_count = _select_top_k(
            top_items,
            context.features.candidates.keys,
            buffers.activations.unit_outputs[0],
            candidate_count,
            buffers.list_builder.id_strings,
        )
        list_length = scored_count
        if scored_count < len(top_items.indexes):
            list_length = pad_with_trending(
                index_arrays, buffers.list_builder, buffers.trending, scored_count, stream_time
            )
            for rank in range(scored_count, list_length):
                top_items.scores[rank] = 0
        elif user != UNKNOWN and list_length > 1:
            _insert_unsold_launch(context, top_items, timeline, buffers.user_hashes[user])
        copy_top_k(top_items, list_length, ranking.items[row], ranking.scores[row])
        for rank in range(list_length):
            reason, cause = _explain_item(context, top_items.indexes[rank], timeline, stream_time)
            ranking.reasons[row, rank] = reason
            ranking.causes[row, rank] = cause

        voters = context.neighbour_state.voters
        neighbour_count = _select_top_k(
            buffers.top_neighbours, voters.indexes, voters.values, voter_count, buffers.user_id_strings
        )
        copy_top_k(
            buffers.top_neighbours, neighbour_count, ranking.neighbours[row], ranking.similarities[row]
        )
        reset_scratch(context, timeline, candidate_count, slot_count)
        set_returned_item_exclusions(buffers.list_builder, index_arrays.interactions, user, np.False_)


@jit_inline
def _select_top_k(top_k: TopK, indexes: Array, scores: Array, count: int, id_strings: IdStrings) -> int:
    """Fill `top_k` from the first `count` of `indexes` and `scores`, and return its size."""
    size = int64(0)
    for position in range(count):
        if scores[position] >= get_score_threshold(top_k, size):
            score = scores[position] + 0.0  # widens to float64
            size = insert_candidate(top_k, size, int64(indexes[position]), score, int64(0), id_strings)
    return size


@jit_inline
def _insert_unsold_launch(context: FeatureContext, top_items: TopK, timeline: Array, user_hash: int) -> None:
    """For users sampled by `user_hash`, replace the last item by an unsold launch, which has no signals."""
    unsold_items = context.popularity.top_items.indexes[UNSOLD]
    unsold_count = context.popularity.lengths[UNSOLD]
    if unsold_count == 0 or user_hash % _SAME_CATEGORY_MODULUS:
        return
    selected_item = UNKNOWN
    for offset in range(unsold_count):
        item = unsold_items[(user_hash // _OTHER_CATEGORY_MODULUS + offset) % unsold_count]
        if context.item_state[item].is_excluded:
            continue
        if _find_purchase_in_category(context.items, context.items[item], timeline) != UNKNOWN:
            selected_item = item
            break
        if selected_item == UNKNOWN and user_hash % _OTHER_CATEGORY_MODULUS == 0:
            selected_item = item
    if selected_item != UNKNOWN:
        last_rank = len(top_items.indexes) - 1
        top_items.indexes[last_rank] = selected_item
        top_items.scores[last_rank] = 0


@jit_inline
def _find_purchase_in_category(items: Array, item_record: Record, timeline: Array) -> int:
    """Return the latest recent item of `timeline` that shares a category with `item_record`, or UNKNOWN."""
    search_length = min(len(timeline), _CATEGORY_HISTORY) if item_record.first_category else 0
    for history_offset in range(search_length):
        purchased_item = int64(timeline[len(timeline) - 1 - history_offset].other_index)
        purchased_record = items[purchased_item]
        for category in (item_record.first_category, item_record.last_category):
            if category == purchased_record.first_category or category == purchased_record.last_category:
                return purchased_item
    return UNKNOWN


@jit_inline
def _explain_item(context: FeatureContext, item: int, timeline: Array, stream_time: int) -> tuple[int, int]:
    """Return the reason code of the signal in which `item` has its largest share, and the causing item."""
    state = context.popularity.state[0]
    item_sales = get_entries(context.timelines.by_item, item)
    sale_count = count_sales_until_now(state, item_sales)
    if sale_count == 0:
        if is_recent_launch(context.popularity, context.items[item], stream_time):
            return NEW, _find_purchase_in_category(context.items, context.items[item], timeline)
        return TRENDING, UNKNOWN
    if context.repeats and context.features.repeat_statistics[item].count:
        return BUY_AGAIN, item
    slot = int64(context.item_state[item].slot)
    strongest_signal = UNKNOWN
    max_share = compute_sales_rate(state, item_sales, sale_count, int64(FAST_SALE_COUNT)) / state.total_rate
    for signal in range(SIGNAL_COUNT):
        share = get_signal(context.signals, slot, signal) / context.features.signal_totals[signal]
        if share > 0 and share >= max_share:
            strongest_signal = signal
            max_share = share
    if strongest_signal == UNKNOWN:
        return TRENDING, UNKNOWN
    if strongest_signal < VOTE_SIGNAL_COUNT:
        return NEIGHBOURS, get_cause(context.signals.votes, slot)
    return BOUGHT_TOGETHER, get_cause(context.signals.pairs, slot)
