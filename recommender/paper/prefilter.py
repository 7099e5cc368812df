"""A float32 SIMD filter that discards most candidates, but never one that belongs in the exact top k.

Candidates are partitioned into small buckets. If k buckets have a maximum of at least x, the kth best score
is at least x, so only buckets whose maximum reaches x are inspected.

A chunk is `depth` consecutive vectors of candidates. Each of its SIMD lanes is one bucket.
"""

from typing import NamedTuple

import numpy as np

from recommender.native.arrays import Array
from recommender.native.jit import int64, jit_inline
from recommender.native.simd import (
    VECTOR_WIDTH,
    Vector,
    allocate_aligned_zeros,
    broadcast,
    count_trailing_zeros,
    get_padded_length,
    load_vector,
    maximum,
    reduce_max,
    round_up_to_vector_width,
    store_vector,
    to_bitmask,
)

FLOAT32_EPSILON = 2.0**-23  # twice the relative error of one float32 operation
_MAX_BUCKET_DEPTH = 8
_MAX_MERGED_MAXIMA = 2048
_LANE_MASK = (1 << VECTOR_WIDTH) - 1


class ScoreEstimates(NamedTuple):
    """Float32 terms of approximate scores: values[c] * weights[c] - shift * offsets[c] for candidate c.

    A candidate whose value is 0 never passes the filter.
    """

    values: Array
    weights: Array
    offsets: Array

    @classmethod
    def allocate(cls, capacity: int) -> ScoreEstimates:
        """Allocate zeroed arrays for up to `capacity` candidates, aligned and padded for SIMD."""
        length = get_padded_length(capacity)
        return cls(
            values=allocate_aligned_zeros(length),
            weights=allocate_aligned_zeros(length),
            offsets=allocate_aligned_zeros(length),
        )


class TopKPrefilter(NamedTuple):
    """Scratch and output buffers for `prefilter_candidates`."""

    bucket_maxima: Array
    merged_maxima: Array  # the bucket maxima, reduced to between about 2k and 3k values
    selected_chunks: Array  # chunk index << VECTOR_WIDTH | a bit for each bucket that reaches the threshold
    passed: Array  # output: candidate indexes

    @classmethod
    def allocate(cls, k: int, capacity: int) -> TopKPrefilter:
        """Allocate for selecting the top `k` of up to `capacity` candidates."""
        bucket_count = get_padded_length(capacity // _MAX_BUCKET_DEPTH + _MAX_MERGED_MAXIMA + VECTOR_WIDTH)
        return cls(
            bucket_maxima=allocate_aligned_zeros(bucket_count),
            merged_maxima=_allocate_merged_maxima(k),
            selected_chunks=np.zeros(bucket_count // VECTOR_WIDTH + 1, np.int64),
            passed=np.zeros(capacity + 1, np.uint32),
        )

    def with_k(self, k: int) -> TopKPrefilter:
        """Return buffers for selecting the top `k`, which share the per-candidate arrays with these."""
        return self._replace(merged_maxima=_allocate_merged_maxima(k))


def _allocate_merged_maxima(k: int) -> Array:
    return np.zeros(min(round_up_to_vector_width(2 * k + 1), _MAX_MERGED_MAXIMA), np.float32)


@jit_inline
def prefilter_candidates(
    prefilter: TopKPrefilter,
    estimates: ScoreEstimates,
    candidate_count: int,
    shift: float,
    k: int,
    relative_error: float,
    tie_tolerance: float,
) -> int:
    """Write the candidates that can be in the top `k` to `prefilter.passed`, and return their count.

    `shift` multiplies `estimates.offsets`, and `relative_error` bounds the error of `estimates.values`.
    Candidates within `tie_tolerance` of the kth score also pass.
    """
    store_vector(estimates.values, candidate_count, broadcast(np.float32(0)))  # Clear the padding.
    depth = max(1, min(-(-candidate_count // len(prefilter.merged_maxima)), _MAX_BUCKET_DEPTH))
    chunk_count, max_product = _compute_bucket_maxima(
        prefilter, estimates, candidate_count, np.float32(shift), depth
    )
    margin = 2 * (relative_error + 4 * FLOAT32_EPSILON) * max_product + 2 * tie_tolerance
    threshold = np.float32(_find_kth_largest(prefilter.merged_maxima, k) - margin)

    selected_count = np.uint64(0)
    for chunk in range(chunk_count):
        bucket_mask = to_bitmask(load_vector(prefilter.bucket_maxima, chunk * VECTOR_WIDTH) >= threshold)
        prefilter.selected_chunks[selected_count] = (chunk << VECTOR_WIDTH) | bucket_mask
        selected_count += np.uint64(bucket_mask != 0)

    passed_count = np.uint64(0)
    for position in range(int64(selected_count)):
        chunk_start = (prefilter.selected_chunks[position] >> VECTOR_WIDTH) * depth * VECTOR_WIDTH
        bucket_mask = prefilter.selected_chunks[position] & _LANE_MASK
        while bucket_mask:
            bucket_start = chunk_start + count_trailing_zeros(bucket_mask)
            bucket_mask = bucket_mask & (bucket_mask - 1)  # Clear the lowest set bit.
            for level in range(depth):
                candidate = np.uint64(min(bucket_start + level * VECTOR_WIDTH, candidate_count))
                value = estimates.values[candidate]
                score = value * estimates.weights[candidate]
                if shift:
                    score -= np.float32(shift) * estimates.offsets[candidate]
                prefilter.passed[passed_count] = candidate
                passed_count += np.uint64((score >= threshold) & (value > 0))
    return int64(passed_count)


@jit_inline
def _compute_bucket_maxima(
    prefilter: TopKPrefilter, estimates: ScoreEstimates, candidate_count: int, shift: np.float32, depth: int
) -> tuple[int, float]:
    """Fill `bucket_maxima` and `merged_maxima`. Return the chunk count and the largest value * weight."""
    merged_maxima = prefilter.merged_maxima
    zeros = broadcast(np.float32(0))
    max_products = zeros
    for offset in range(0, len(merged_maxima), VECTOR_WIDTH):
        store_vector(merged_maxima, offset, zeros)

    chunk_count = 0
    merge_offset = 0
    start = 0
    while start < candidate_count:
        chunk_maxima = zeros
        end = min(start + depth * VECTOR_WIDTH, candidate_count)
        while start < end:
            scores: Vector = load_vector(estimates.values, start) * load_vector(estimates.weights, start)
            if shift:
                max_products = maximum(max_products, scores)
                scores = scores - load_vector(estimates.offsets, start) * shift
            chunk_maxima = maximum(chunk_maxima, scores)
            start += VECTOR_WIDTH
        max_products = maximum(max_products, chunk_maxima)
        store_vector(prefilter.bucket_maxima, chunk_count * VECTOR_WIDTH, chunk_maxima)
        merged = maximum(chunk_maxima, load_vector(merged_maxima, merge_offset))
        store_vector(merged_maxima, merge_offset, merged)
        chunk_count += 1
        merge_offset = merge_offset + VECTOR_WIDTH if merge_offset + VECTOR_WIDTH < len(merged_maxima) else 0
    return chunk_count, reduce_max(max_products)


@jit_inline
def _find_kth_largest(values: Array, k: int) -> float:
    """Return the `k`th largest of the non-negative `values`, or 0 if there are fewer than `k`."""
    lane_maxima = broadcast(np.float32(0))
    for start in range(0, len(values), VECTOR_WIDTH):
        lane_values = load_vector(values, start)
        at_least_counts = broadcast(np.int32(0))
        for other in range(len(values)):
            at_least_counts = at_least_counts + (lane_values <= values[other])
        lane_maxima = maximum(lane_maxima, lane_values * (at_least_counts >= k))
    return reduce_max(lane_maxima)
