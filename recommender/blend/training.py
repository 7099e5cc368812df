"""Online training: score a buyer's candidates as of just before a basket, then take one gradient step."""

from typing import NamedTuple

import numpy as np

from recommender.blend.context import FeatureContext
from recommender.blend.features import compute_features, reset_scratch
from recommender.blend.model import Activations, Model, apply_adagrad_step, predict_probabilities
from recommender.blend.popularity import FAST
from recommender.blend.timelines import count_sales_before
from recommender.native.arrays import Array
from recommender.native.jit import int64, jit_inline, unchecked_kernel
from recommender.structures.ragged_array import get_entries

# `previous_time` is the time of the latest strictly earlier queued basket, of any user.
BASKET_DTYPE = np.dtype([("user", "i8"), ("time", "i8"), ("previous_time", "i8")])

# Baskets are downsampled if their user, their first item, or new users exceed a quota within the window.
_WINDOW_SIZE = 256
_USER_QUOTA = 8
_ITEM_QUOTA = 32
_NEW_USER_QUOTA = 48
_TYPICAL_NEW_USER_SHARE = 0.9  # From this share of the window, new users are normal traffic and not a burst.
_GOLDEN_RATIO_FRACTION = 0.6180339887498949
_NDCG_CUTOFF = 10


class SamplingWindow(NamedTuple):
    """Ring buffers over the latest baskets, which limit the influence of one account or burst."""

    users: Array
    items: Array  # each basket's first item
    is_new_user: Array  # 1 if the basket was the user's first
    basket_count: Array  # one int64: baskets recorded so far

    @classmethod
    def allocate(cls) -> SamplingWindow:
        """Return an empty window, in which every entry is -1."""
        return cls(
            users=np.full(_WINDOW_SIZE, -1),
            items=np.full(_WINDOW_SIZE, -1),
            is_new_user=np.full(_WINDOW_SIZE, -1),
            basket_count=np.zeros(1, np.int64),
        )


@unchecked_kernel
def train_on_baskets(
    context: FeatureContext, model: Model, activations: Activations, window: SamplingWindow, baskets: Array
) -> None:
    """Update `model` from those of `baskets`, in time order, that `window` samples.

    The cutoff of `context.popularity` must not be later than the first basket.
    """
    state = context.popularity.state[0]
    if context.popularity.lengths[FAST] == 0:
        return
    for position in range(len(baskets)):
        user = baskets[position].user
        time = baskets[position].time
        timeline = get_entries(context.timelines.by_user, user)
        start = count_sales_before(timeline, time)
        end = count_sales_before(timeline, time + 1)
        if start < end and _sample_basket(window, user, int64(timeline[start].other_index), start == 0):
            state.now = max(state.now, baskets[position].previous_time)
            candidate_count, _, slot_count = compute_features(context, user, timeline[:start])
            _train_on_basket(context, model, activations, candidate_count, timeline[start:end])
            reset_scratch(context, timeline[:start], candidate_count, slot_count)


@jit_inline
def _train_on_basket(
    context: FeatureContext, model: Model, activations: Activations, candidate_count: int, purchases: Array
) -> None:
    """Take one step on the softmax loss, if at least one of `purchases` is a candidate."""
    features = context.features
    gradients = activations.score_gradients  # first holds the 0 or 1 labels
    hit_count = 0
    relevant_count = 0  # purchases that are candidates, or are not excluded
    for candidate in range(candidate_count):
        gradients[candidate] = 0
    for position in range(len(purchases)):
        item = purchases[position].other_index
        is_hit = False
        # Every candidate is marked `is_excluded`, so other items need no search.
        for candidate in range(candidate_count if context.item_state[item].is_excluded else 0):
            if features.candidates.keys[candidate] == item:
                gradients[candidate] = 1
                is_hit = True
        hit_count += is_hit
        relevant_count += is_hit or not context.item_state[item].is_excluded
    if hit_count:
        predict_probabilities(model.weights, features, activations, candidate_count)
        # The divisor weights each hit by its approximate contribution to a list's NDCG.
        divisor = min(relevant_count, _NDCG_CUTOFF)
        for candidate in range(candidate_count):
            probability = activations.unit_outputs[0, candidate]
            gradients[candidate] = (hit_count * probability - gradients[candidate]) / divisor
        apply_adagrad_step(model, features, activations, candidate_count)


@jit_inline
def _sample_basket(window: SamplingWindow, user: int, first_item: int, is_new_user: bool) -> bool:
    """Record a basket in `window`, and return True if the model should train on it."""
    window.basket_count[0] += 1
    write_index = window.basket_count[0] % _WINDOW_SIZE
    user_count = _record_and_count_key(window.users, write_index, user)
    item_count = _record_and_count_key(window.items, write_index, first_item)
    new_user_count = _record_and_count_key(window.is_new_user, write_index, int64(is_new_user))
    probability = min(1.0, _USER_QUOTA / user_count) ** 2
    probability *= min(1.0, _ITEM_QUOTA / item_count) ** 2
    if is_new_user and new_user_count < _WINDOW_SIZE * _TYPICAL_NEW_USER_SHARE:
        probability *= min(1.0, _NEW_USER_QUOTA / new_user_count)
    # Multiples of the golden ratio modulo 1 are uniformly distributed and deterministic.
    return bool(window.basket_count[0] * _GOLDEN_RATIO_FRACTION % 1 < probability)


@jit_inline
def _record_and_count_key(ring_buffer: Array, write_index: int, key: int) -> int:
    """Write `key` to `ring_buffer[write_index]` and return its occurrence count, which is at least 1."""
    ring_buffer[write_index] = key
    key_count = 0
    for position in range(len(ring_buffer)):
        key_count += ring_buffer[position] == key
    return key_count
