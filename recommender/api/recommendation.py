"""The result types of `Recommender.recommend` and `Recommender.recommend_arrays`."""

from itertools import repeat
from typing import NamedTuple

import numpy as np

from recommender.native.arrays import Array
from recommender.ranking.result import REASONS, Ranking
from recommender.structures.vocabulary import UNKNOWN


class Recommendation(NamedTuple):
    """One user's list, best first."""

    user_id: str
    item_ids: list[str]
    scores: list[float]
    reasons: list[str]
    because: list[str | None]  # for each item, the user's purchase that led to it, if any
    as_of: float | None  # the clock in Unix seconds, or None until it starts


class RecommendationArrays(NamedTuple):
    """The lists of n users as NumPy arrays, with one row for each user, best item first.

    Ids and reasons are strings in object arrays. From column `lengths[row]` on, a row is padded with None,
    or with 0 in `scores`.
    """

    user_ids: Array  # (n,)
    item_ids: Array  # (n, top)
    scores: Array  # (n, top) float64
    reasons: Array  # (n, top)
    because: Array  # (n, top): the user's purchase that led to each item, or None
    lengths: Array  # (n,) int64
    as_of: float | None  # the clock in Unix seconds, or None until it starts


def build_recommendation_arrays(
    user_ids: list[str], ranking: Ranking, item_ids: Array, as_of: float | None
) -> RecommendationArrays:
    """Convert `ranking`, whose rows belong to `user_ids`, from indexes and reason codes to strings.

    `item_ids` maps an item index to its id, and UNKNOWN to None. The result shares `ranking.scores`.
    """
    user_count, top = ranking.items.shape
    reasons = REASONS.take(ranking.reasons)
    lengths = np.empty(user_count, np.int64)
    lengths.fill(top)  # np.full is several times slower for small arrays.
    if UNKNOWN in ranking.items[:, -1].tolist():  # Lists are usually full, which needs no mask.
        is_padding = ranking.items == UNKNOWN
        reasons[is_padding] = None
        lengths -= is_padding.sum(axis=1)
    return RecommendationArrays(
        np.fromiter(user_ids, object, user_count),
        item_ids.take(ranking.items),
        ranking.scores,
        reasons,
        item_ids.take(ranking.causes),
        lengths,
        as_of,
    )


def build_recommendations(arrays: RecommendationArrays) -> list[Recommendation]:
    """Convert each row of `arrays` to a `Recommendation` without padding."""
    item_ids = arrays.item_ids.tolist()
    scores = arrays.scores.tolist()
    reasons = arrays.reasons.tolist()
    because = arrays.because.tolist()
    top = arrays.item_ids.shape[1]
    for row, length in enumerate(arrays.lengths.tolist()):
        if length < top:
            del item_ids[row][length:]
            del scores[row][length:]
            del reasons[row][length:]
            del because[row][length:]
    field_values = zip(arrays.user_ids.tolist(), item_ids, scores, reasons, because, repeat(arrays.as_of))
    # Equivalent to `Recommendation._make`, without a Python-level call for each user.
    return list(map(tuple.__new__, repeat(Recommendation), field_values))
