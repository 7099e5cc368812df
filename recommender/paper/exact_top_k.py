"""Top-k selection on exact scores, in the order of `insert_candidate` but without its unpredictable branches.

A candidate's rank is the number of candidates that precede it, counted with SIMD comparisons. That is
quadratic, so candidates are ranked in rounds of about 2k: the top k so far, and the next that can beat them.
"""

import math
from typing import NamedTuple

import numpy as np

from recommender.native.arrays import Array
from recommender.native.jit import int64, jit_inline
from recommender.native.simd import (
    VECTOR_WIDTH,
    broadcast,
    get_padded_length,
    load_vector,
    round_up_to_vector_width,
    store_vector,
)
from recommender.paper.id_sort_keys import IdSortKeys
from recommender.structures.top_k import TIE_TOLERANCE, TopK, insert_candidate
from recommender.structures.vocabulary import UNKNOWN


class ExactTopKBuffers(NamedTuple):
    """Input and scratch buffers for `select_top_k`, which overwrites all of them."""

    indexes: Array  # input: the user or item index of each candidate
    scores: Array  # input: parallel to `indexes`
    keys: Array  # the id sort keys of the current round
    ranks: Array  # the ranks within the current round

    @classmethod
    def allocate(cls, k: int, capacity: int) -> ExactTopKBuffers:
        """Allocate for selecting the top `k` of up to `capacity` candidates."""
        indexes = np.zeros(capacity + 1, np.uint32)
        scores = np.zeros(get_padded_length(capacity))
        return cls(indexes, scores, *_allocate_round_buffers(k))

    def with_k(self, k: int) -> ExactTopKBuffers:
        """Return buffers for selecting the top `k`, which share the input arrays with these."""
        return ExactTopKBuffers(self.indexes, self.scores, *_allocate_round_buffers(k))


def _allocate_round_buffers(k: int) -> tuple[Array, Array]:
    round_capacity = round_up_to_vector_width(2 * k + 1)
    keys = np.zeros(round_capacity, np.int64)
    ranks = np.zeros(round_capacity, np.int32)
    return keys, ranks


@jit_inline
def select_top_k(top_k: TopK, buffers: ExactTopKBuffers, candidate_count: int, sort_keys: IdSortKeys) -> int:
    """Fill `top_k` from the first `candidate_count` candidates in `buffers`, and return its size."""
    indexes, scores, keys, _ = buffers
    read_position = np.uint64(0)
    size = int64(0)
    kth_score = -math.inf
    kth_key = int64(0)
    while True:
        # Compact the candidates that can displace the kth entry, behind the `size` entries so far.
        round_size = np.uint64(size)
        while read_position < np.uint64(candidate_count) and round_size < np.uint64(len(keys)):
            index = indexes[read_position]
            score = scores[read_position]
            key = sort_keys.keys[index]
            indexes[round_size] = index
            scores[round_size] = score
            keys[round_size] = key
            has_higher_score = score > kth_score + TIE_TOLERANCE
            can_win_tie = (score >= kth_score - TIE_TOLERANCE) & (key <= kth_key)
            round_size += np.uint64(has_higher_score | can_win_tie)
            read_position += np.uint64(1)
        if int64(round_size) > size:
            size = _rank_round(top_k, buffers, int64(round_size), sort_keys)
        if read_position == np.uint64(candidate_count):
            return size

        for rank in range(size):
            indexes[rank] = top_k.indexes[rank]
            scores[rank] = top_k.scores[rank]
            keys[rank] = sort_keys.keys[indexes[rank]]
        kth_score = scores[size - 1]
        kth_key = keys[size - 1]


@jit_inline
def _rank_round(top_k: TopK, buffers: ExactTopKBuffers, round_size: int, sort_keys: IdSortKeys) -> int:
    """Fill `top_k` from the first `round_size` candidates in `buffers`, and return its size."""
    indexes, scores, keys, ranks = buffers
    for start in range(0, round_size, VECTOR_WIDTH):
        lane_scores = load_vector(scores, start)
        lane_keys = load_vector(keys, start)
        lane_ranks = broadcast(np.int32(0))
        lower_bounds = lane_scores - TIE_TOLERANCE
        upper_bounds = lane_scores + TIE_TOLERANCE
        for other in range(round_size):
            has_lower_score = upper_bounds < scores[other]
            loses_tie = (lower_bounds <= scores[other]) & (lane_keys > keys[other])
            lane_ranks = lane_ranks + (has_lower_score | loses_tie)
        store_vector(ranks, start, lane_ranks)

    size = min(round_size, len(top_k.indexes))
    ranked_count = 0
    # The keys are no longer needed, so their buffer is reused. Element `size` absorbs all lower ranks.
    candidates_by_rank = keys
    for rank in range(size):
        candidates_by_rank[rank] = UNKNOWN
    for position in range(round_size):
        candidates_by_rank[np.uint64(min(ranks[position], size))] = position
        ranked_count += ranks[position] < size
    are_ranks_distinct = ranked_count == size
    for rank in range(size):
        are_ranks_distinct &= candidates_by_rank[rank] != UNKNOWN
        candidate = np.uint64(max(candidates_by_rank[rank], 0))
        top_k.indexes[rank] = indexes[candidate]
        top_k.scores[rank] = scores[candidate]

    if not are_ranks_distinct:  # Some candidates tie on both score and key, so compare their ids as text.
        for position in range(round_size):
            insert_candidate(
                top_k,
                min(position, size),
                int64(indexes[position]),
                scores[position],
                int64(0),
                sort_keys.id_strings,
            )
    return size
