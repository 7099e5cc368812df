"""Compute the model's input: the features of one user and of each of that user's candidates.

Durations are in active time, and are divided by the popularity state's `time_scale`. The other divisors and
multipliers only bring typical values near 1. Stored weights depend on them.
"""

import math

import numpy as np

from recommender.blend.active_time import compute_age, get_active_time
from recommender.blend.candidates import select_candidates
from recommender.blend.context import FeatureContext
from recommender.blend.feature_table import (
    CANDIDATE_FEATURE_COUNT,
    FIRST_REPEAT_ROW,
    USER_FEATURE_COUNT,
    get_candidate_feature_row,
    get_user_feature_index,
)
from recommender.blend.neighbours import MAX_HISTORY_ITEMS, find_voters, slice_history_items
from recommender.blend.popularity import compute_rate_from_age, compute_sales_rate, count_sales_until_now
from recommender.blend.signals import (
    SIGNAL_COUNT,
    SIGNAL_NAMES,
    accumulate_pairs,
    accumulate_votes,
    clear_signals,
    get_signal,
)
from recommender.blend.timeline_slices import slice_until_now
from recommender.blend.timelines import get_time
from recommender.native.arrays import Array
from recommender.native.jit import int64, jit_fastmath, jit_function, jit_inline

_RATE_SALE_COUNTS = (1, 4, 12, 32, 96, 384)  # Each rate feature covers this many of an item's latest sales.
_USER_FEATURE_HISTORY = 32  # User features cover this many of the user's latest purchases.
_USER_FEATURE_SALE_COUNT = 32  # The popularity of each such purchase is the rate of this many sales.

_LOG_SCALE = 0.25  # The model's input is this multiple of a base-2 logarithm.
_FLOAT32_ONE_BITS = 0x3F800000
_FLOAT32_EXPONENT_UNIT = 2**23

# Rows of `CandidateFeatures.values`. Numba compiles module-level constants into the kernels.
_WEAK_SIGNAL_ROWS = tuple(get_candidate_feature_row(f"{name}_weak") for name in SIGNAL_NAMES)
_STRONG_SIGNAL_ROWS = tuple(get_candidate_feature_row(f"{name}_strong") for name in SIGNAL_NAMES)
_SALES_RATE_ROWS = tuple(get_candidate_feature_row(f"sales_rate_{count}") for count in _RATE_SALE_COUNTS)
_SALE_COUNT_ROW = get_candidate_feature_row("sale_count")
_ITEM_AGE_ROW = get_candidate_feature_row("item_age")
_IS_REPEAT_ROW = get_candidate_feature_row("is_repeat")
_REPEAT_COUNT_ROW = get_candidate_feature_row("repeat_count")
_REPEAT_DECAYED_COUNT_ROW = get_candidate_feature_row("repeat_decayed_count")
_REPEAT_LAST_AGE_ROW = get_candidate_feature_row("repeat_last_age")
_REPEAT_DUE_RATIO_ROW = get_candidate_feature_row("repeat_due_ratio")
_REPEAT_FIRST_AGE_ROW = get_candidate_feature_row("repeat_first_age")

# Indexes of `CandidateFeatures.user_features`.
_USER_PURCHASE_COUNT = get_user_feature_index("user_purchase_count")
_USER_MEAN_SALES_RATE = get_user_feature_index("user_mean_sales_rate")
_USER_MEAN_ITEM_AGE = get_user_feature_index("user_mean_item_age")
_USER_MEAN_REPEAT_COUNT = get_user_feature_index("user_mean_repeat_count")
_USER_MEAN_BASKET_SIZE = get_user_feature_index("user_mean_basket_size")
_USER_HISTORY_AGE = get_user_feature_index("user_history_age")
_USER_IDLE_TIME = get_user_feature_index("user_idle_time")
_USER_RECENCY = get_user_feature_index("user_recency")

assert _USER_FEATURE_HISTORY <= MAX_HISTORY_ITEMS, "user features read the sales of `history_items`"


@jit_function
def compute_features(context: FeatureContext, user: int, timeline: Array) -> tuple[int, int, int]:
    """Fill `context.features` for `user`, whose sales are `timeline`, as of the popularity state's `now`.

    Return the numbers of candidates, voters and signal slots. Call `reset_scratch` before the next user.
    """
    timelines = context.timelines
    state = context.popularity.state[0]
    signals = context.signals
    features = context.features
    history = timeline[: count_sales_until_now(state, timeline)]
    history_items = features.history_items
    for position in range(0 if context.repeats else len(timeline)):
        context.item_state[timeline[position].other_index].is_excluded = True
    slice_history_items(timelines, state, history, history_items)
    voter_count = find_voters(
        timelines.by_item.data,
        state,
        context.neighbour_state,
        user,
        history,
        history_items,
        context.max_voters,
        signals.votes.causes,
    )
    voters = context.neighbour_state.voters
    slot_count = accumulate_votes(
        context.time_groups, timelines, context.popularity, signals, voters, voter_count
    )
    slot_count = accumulate_pairs(
        timelines, context.popularity, signals, user, history, history_items, slot_count
    )
    candidate_count = select_candidates(context, history, slot_count)
    _gather_raw_values(context, candidate_count)
    _normalize_values(context, candidate_count)
    for column in range(candidate_count if context.repeats else 0):
        _compute_repeat_features(context, column)
    _apply_logarithm(context, candidate_count)
    _compute_user_features(context, history)
    return candidate_count, voter_count, slot_count


@jit_inline
def reset_scratch(context: FeatureContext, timeline: Array, candidate_count: int, slot_count: int) -> None:
    """Clear the per-list state that `compute_features` set for `timeline`, given the counts it returned."""
    features = context.features
    clear_signals(context.signals, context.item_state, slot_count)
    for position in range(len(timeline)):
        item = timeline[position].other_index
        if context.repeats:
            features.repeat_statistics[item].count = 0
            features.repeat_statistics[item].decayed_count = 0
        context.item_state[item].is_excluded = False
    for column in range(candidate_count):
        context.item_state[features.candidates.keys[column]].is_excluded = False


@jit_inline
def _gather_raw_values(context: FeatureContext, candidate_count: int) -> None:
    """Load each candidate's signals, sale count and ages. With no arithmetic, the cache misses overlap."""
    state = context.popularity.state[0]
    candidates = context.features.candidates
    values = context.features.values
    sales = context.timelines.by_item.data
    now = state.now
    active_now = get_active_time(state, now)
    slice_until_now(context.timelines.by_item, state, candidates, candidate_count)
    for column in range(candidate_count):
        slot = int64(context.item_state[candidates.keys[column]].slot)
        for signal in range(SIGNAL_COUNT):
            values[_WEAK_SIGNAL_ROWS[signal], column] = get_signal(context.signals, slot, signal)
    for column in range(candidate_count):
        values[_SALE_COUNT_ROW, column] = candidates.ends[column] - candidates.starts[column]
        launch_time = min(context.items[candidates.keys[column]].launch_time, now)
        values[_ITEM_AGE_ROW, column] = max(active_now - get_active_time(state, launch_time), 0)
    for rate_index, window_size in enumerate(_RATE_SALE_COUNTS):
        window_ages = values[_SALES_RATE_ROWS[rate_index]]
        for column in range(candidate_count):
            window_start = np.uint64(max(candidates.ends[column] - window_size, candidates.starts[column]))
            window_ages[column] = active_now - get_active_time(state, get_time(sales[window_start]))


@jit_fastmath
def _normalize_values(context: FeatureContext, candidate_count: int) -> None:
    """Convert the raw values, in place, to positive numbers near 1."""
    state = context.popularity.state[0]
    values = context.features.values
    for signal in range(SIGNAL_COUNT):
        weak_values = values[_WEAK_SIGNAL_ROWS[signal]]
        strong_values = values[_STRONG_SIGNAL_ROWS[signal]]
        total = context.features.signal_totals[signal]
        for column in range(candidate_count):
            share = weak_values[column] / total
            weak_values[column] = np.float32(1000) * share + np.float32(0.2)
            strong_values[column] = np.float32(200) * share + np.float32(1)
    sale_counts = values[_SALE_COUNT_ROW]
    item_ages = values[_ITEM_AGE_ROW]
    shop_age = np.float32(compute_age(state, state.first_sale))
    time_resolution = np.float32(state.time_resolution)
    time_scale = np.float32(state.time_scale)
    for rate_index, window_size in enumerate(_RATE_SALE_COUNTS):
        rates = values[_SALES_RATE_ROWS[rate_index]]  # holds the window ages until overwritten
        for column in range(candidate_count):
            rate = compute_rate_from_age(
                rates[column], sale_counts[column], np.float32(window_size), shop_age, time_resolution
            )
            rates[column] = rate * (time_scale / np.float32(8))
    for column in range(candidate_count):
        scaled_count = sale_counts[column] / np.float32(100)
        scaled_age = (item_ages[column] + time_resolution) / (np.float32(16) * time_scale)
        sale_counts[column] = scaled_count
        item_ages[column] = scaled_age


@jit_inline
def _compute_repeat_features(context: FeatureContext, column: int) -> None:
    """Compute the repeat-purchase features of the candidate in `column`. The neutral value is 1."""
    state = context.popularity.state[0]
    values = context.features.values[:, column]
    statistics = context.features.repeat_statistics[context.features.candidates.keys[column]]
    for feature_row in range(FIRST_REPEAT_ROW, CANDIDATE_FEATURE_COUNT):
        values[feature_row] = 1
    if statistics.count:
        last_age = compute_age(state, statistics.last_time) + state.time_resolution
        first_age = compute_age(state, statistics.first_time) + state.time_resolution
        time_span = first_age - last_age + state.time_resolution
        values[_IS_REPEAT_ROW] = 16
        values[_REPEAT_COUNT_ROW] = statistics.count
        values[_REPEAT_DECAYED_COUNT_ROW] = 1 + 8 * statistics.decayed_count
        values[_REPEAT_LAST_AGE_ROW] = last_age / (4 * state.time_scale)
        values[_REPEAT_FIRST_AGE_ROW] = (last_age + time_span) / (4 * state.time_scale)
        if statistics.count > 1:
            values[_REPEAT_DUE_RATIO_ROW] = last_age * (statistics.count - 1) / time_span


@jit_inline
def _apply_logarithm(context: FeatureContext, candidate_count: int) -> None:
    """Replace each active candidate feature, which must be positive, by its approximate scaled logarithm."""
    for feature_row in range(context.features.active_feature_count):
        values = context.features.values[feature_row]
        for column in range(candidate_count):
            # A float's bit pattern is a piecewise-linear approximation of its logarithm.
            bits = np.float32(values[column]).view(np.int32)
            log_bits = np.float32(np.int32(bits - _FLOAT32_ONE_BITS))
            values[column] = log_bits * np.float32(_LOG_SCALE / _FLOAT32_EXPONENT_UNIT)


@jit_inline
def _compute_user_features(context: FeatureContext, history: Array) -> None:
    """Fill `user_features` from the user's timeline `history`. The neutral value is 0."""
    values = context.features.user_features
    state = context.popularity.state[0]
    history_items = context.features.history_items
    recent = history[max(0, len(history) - _USER_FEATURE_HISTORY) :]
    basket_count = 0
    for feature_index in range(USER_FEATURE_COUNT):
        values[feature_index] = 0
    values[_USER_PURCHASE_COUNT] = _LOG_SCALE * math.log2((len(history) + 0.25) / 16)
    for position in range(len(recent)):
        item = int64(recent[position].other_index)
        time = get_time(recent[position])
        weight = _LOG_SCALE / len(recent)
        history_offset = len(recent) - 1 - position
        start = history_items.starts[history_offset]
        end = history_items.ends[history_offset]
        item_sales = context.timelines.by_item.data[start:end]
        basket_count += position == 0 or time != get_time(recent[position - 1])
        launch_time = min(context.items[item].launch_time, time)
        item_age = max(get_active_time(state, time) - get_active_time(state, launch_time), 0)
        sales_rate = compute_sales_rate(state, item_sales, len(item_sales), int64(_USER_FEATURE_SALE_COUNT))
        values[_USER_MEAN_SALES_RATE] += weight * math.log2(sales_rate * state.time_scale / 2)
        values[_USER_MEAN_ITEM_AGE] += weight * math.log2(
            (item_age + state.time_resolution) / (4 * state.time_scale)
        )
        if context.repeats:
            repeat_count = max(context.features.repeat_statistics[item].count, 1)
            values[_USER_MEAN_REPEAT_COUNT] += weight * 2 * math.log2(repeat_count)
    if basket_count:
        idle_time = compute_age(state, get_time(recent[len(recent) - 1])) + state.time_resolution
        history_age = compute_age(state, get_time(recent[0])) + state.time_resolution
        values[_USER_MEAN_BASKET_SIZE] = _LOG_SCALE * math.log2(len(recent) / basket_count)
        values[_USER_HISTORY_AGE] = _LOG_SCALE * math.log2(history_age / (4 * state.time_scale))
        values[_USER_IDLE_TIME] = _LOG_SCALE * math.log2(idle_time / state.time_scale)
        values[_USER_RECENCY] = state.time_resolution / idle_time
