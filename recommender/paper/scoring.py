"""Item scores from the neighbours' ratings.

Over the neighbours t, the score of item j is

    score(j) = sum((rating[t, j] - mean[t]) * similarity[t]) / sum(similarity[t])

An item's votes are the only term that depends on j: sum(rating[t, j] * similarity[t]).
"""

from typing import NamedTuple

import numpy as np

from recommender.index.index_arrays import IndexArrays
from recommender.native.arrays import Array
from recommender.native.intrinsics import prefetch
from recommender.native.jit import int64, jit_inline, jit_view
from recommender.paper.batch_cache import BatchCache, get_launch_groups
from recommender.paper.exact_top_k import ExactTopKBuffers
from recommender.paper.prefilter import FLOAT32_EPSILON, ScoreEstimates, TopKPrefilter, prefilter_candidates
from recommender.ranking.list_builder import ListBuilder
from recommender.structures.ragged_array import get_entries
from recommender.structures.top_k import TIE_TOLERANCE


class ScoringBuffers(NamedTuple):
    """Scratch buffers for `score_items`."""

    votes: Array  # by item; all zero between calls
    candidates: Array  # the items with votes, possibly with duplicates
    candidate_votes: Array  # parallel to `candidates`; 0 for a duplicate
    estimates: ScoreEstimates  # `candidate_votes` in float32
    prefilter: TopKPrefilter
    exact_buffers: ExactTopKBuffers

    @classmethod
    def allocate(cls, top: int, item_capacity: int) -> ScoringBuffers:
        """Allocate for lists of `top` items out of up to `item_capacity`."""
        candidate_capacity = 2 * item_capacity  # every item once, and one more row of any length
        estimates = ScoreEstimates.allocate(candidate_capacity)
        estimates.weights[:] = 1
        return cls(
            votes=np.zeros(item_capacity),
            candidates=np.zeros(candidate_capacity, np.uint32),
            candidate_votes=np.zeros(candidate_capacity),
            estimates=estimates,
            prefilter=TopKPrefilter.allocate(top, candidate_capacity),
            exact_buffers=ExactTopKBuffers.allocate(top, item_capacity),
        )

    def with_top(self, top: int) -> ScoringBuffers:
        """Return buffers for lists of `top` items, which share the per-item arrays with these."""
        return self._replace(
            prefilter=self.prefilter.with_k(top), exact_buffers=self.exact_buffers.with_k(top)
        )


@jit_view
def score_items(
    arrays: IndexArrays,
    cache: BatchCache,
    builder: ListBuilder,
    buffers: ScoringBuffers,
    neighbours: Array,
    similarities: Array,
    excluded_entries: Array,
) -> int:
    """Write the items that can reach the list, and their scores, to `buffers.exact_buffers`.

    Skip ineligible items, and those in the row `excluded_entries` or in `builder.exclusion_mask`.
    Return the number of items written.
    """
    similarity_sum = 0.0
    weighted_rating_sum = 0.0
    for rank in range(len(neighbours)):
        similarity_sum += similarities[rank]
        weighted_rating_sum += similarities[rank] * arrays.rating_sums[neighbours[rank]]
    weighted_mean_sum = weighted_rating_sum / arrays.counters[0].known_item_count
    scale = arrays.time_groups.rating_unit / similarity_sum

    candidate_count = _accumulate_votes(arrays, cache, buffers, neighbours, similarities, excluded_entries)
    # The first iteration checks only the items that pass the prefilter, because they are usually all allowed.
    # If one is not, the estimates of all disallowed items are zeroed, and the second iteration succeeds.
    while True:
        top = len(builder.top_items.indexes)
        tie_tolerance = TIE_TOLERANCE / scale
        passed_count = prefilter_candidates(
            buffers.prefilter, buffers.estimates, candidate_count, 0.0, top, FLOAT32_EPSILON, tie_tolerance
        )
        are_all_allowed = True
        for position in range(passed_count):
            candidate = buffers.prefilter.passed[position]
            item = buffers.candidates[candidate]
            buffers.exact_buffers.indexes[position] = item
            score = (buffers.candidate_votes[candidate] - weighted_mean_sum) * scale
            buffers.exact_buffers.scores[position] = score
            are_all_allowed &= _is_allowed(arrays.items, builder.exclusion_mask, item)
        if are_all_allowed:
            return passed_count
        for position in range(candidate_count):
            buffers.estimates.values[position] *= np.float32(
                _is_allowed(arrays.items, builder.exclusion_mask, buffers.candidates[position])
            )


@jit_inline
def _is_allowed(items: Array, exclusion_mask: Array, item: int) -> bool:
    return bool(items[item].eligible & ~exclusion_mask[item])


@jit_inline
def _accumulate_votes(
    arrays: IndexArrays,
    cache: BatchCache,
    buffers: ScoringBuffers,
    neighbours: Array,
    similarities: Array,
    excluded_entries: Array,
) -> int:
    """Fill `candidates`, `candidate_votes` and `estimates` of `buffers`, and return the candidate count."""
    votes = buffers.votes
    candidates = buffers.candidates
    candidate_count = int64(0)
    launch_groups = get_launch_groups(arrays, cache)
    for rank in range(len(neighbours)):
        row = get_entries(arrays.rows, int64(neighbours[rank]))
        similarity = similarities[rank]
        next_row = get_entries(arrays.rows, int64(neighbours[min(rank + 1, len(neighbours) - 1)]))
        if candidate_count + len(row) > len(candidates):
            candidate_count = _deduplicate_candidates(buffers)
        for position in range(len(row)):
            prefetch(next_row, np.uint64(position))
            item = np.uint64(row[position].item)
            rating = arrays.time_groups.rating_table[launch_groups[item], row[position].group]
            votes[item] += similarity * rating
            candidates[np.uint64(candidate_count + position)] = item
        candidate_count += len(row)
    for position in range(len(excluded_entries)):
        votes[excluded_entries[position].item] = 0.0
    for candidate in range(candidate_count):
        item = np.uint64(candidates[candidate])
        buffers.candidate_votes[candidate] = votes[item]
        votes[item] = 0.0
    for candidate in range(candidate_count):
        buffers.estimates.values[candidate] = buffers.candidate_votes[candidate]
    return candidate_count


@jit_inline
def _deduplicate_candidates(buffers: ScoringBuffers) -> int:
    """Rebuild `buffers.candidates` without duplicates, which leaves capacity for any row. Return their count.

    This runs only when candidates outnumber items, so the scan costs less than appending them did.
    """
    distinct_count = 0
    for item in range(len(buffers.votes)):
        buffers.candidates[distinct_count] = item
        distinct_count += buffers.votes[item] > 0
    return distinct_count
