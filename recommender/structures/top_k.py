"""Top-k selection by insertion into a sorted buffer, with deterministic tie-breaking."""

import math
from typing import NamedTuple

import numpy as np

from recommender.native.arrays import Array
from recommender.native.jit import jit_inline
from recommender.structures.vocabulary import IdStrings, is_id_less

# Mathematically equal scores can differ by rounding error, so scores within this distance tie.
TIE_TOLERANCE = 1e-11


class TopK(NamedTuple):
    """Parallel arrays in order of descending score, descending tie-break and ascending id.

    The caller tracks the size, which is the count of occupied entries.
    """

    indexes: Array  # of users or items
    scores: Array
    tie_breaks: Array

    @classmethod
    def allocate(cls, capacity: int) -> TopK:
        """Return a buffer for the best `capacity` candidates."""
        return cls(np.zeros(capacity, np.int64), np.zeros(capacity), np.zeros(capacity, np.int64))


@jit_inline
def insert_candidate(
    top_k: TopK, size: int, index: int, score: float, tie_break: int, id_strings: IdStrings
) -> int:
    """Insert the candidate `index` if it ranks within the capacity of `top_k`, and return the new `size`."""
    indexes, scores, tie_breaks = top_k
    rank = size
    while rank > 0:
        previous_rank = rank - 1
        if score < scores[previous_rank] - TIE_TOLERANCE:
            break
        if score <= scores[previous_rank] + TIE_TOLERANCE:
            if tie_break < tie_breaks[previous_rank]:
                break
            if tie_break == tie_breaks[previous_rank] and is_id_less(
                id_strings, indexes[previous_rank], index
            ):
                break
        if rank < len(indexes):
            indexes[rank] = indexes[previous_rank]
            scores[rank] = scores[previous_rank]
            tie_breaks[rank] = tie_breaks[previous_rank]
        rank = previous_rank
    if rank < len(indexes):
        indexes[rank] = index
        scores[rank] = score
        tie_breaks[rank] = tie_break
    return min(size + 1, len(indexes))


@jit_inline
def get_score_threshold(top_k: TopK, size: int) -> float:
    """Return the score below which `insert_candidate` rejects a candidate, given the current `size`."""
    return float(top_k.scores[size - 1] - TIE_TOLERANCE) if size == len(top_k.indexes) else -math.inf
