"""Exact nearest neighbours: estimate every similarity in float32, then recompute the best ones in float64.

Over n items, with s a row's sum and q its sum of squares,

    pearson(u, v) = (n u·v - s_u s_v) / sqrt((n q_u - s_u²) (n q_v - s_v²))

and cosine is the same with n = 1 and s = 0. The code calls n q - s² a row's variance, and the numerator the
covariance; both are scaled by n². A user's weight is 1 / sqrt(variance).

A row with many postings uses a dense search, which scans the dot products of all users. Any other row uses a
sparse search, which collects only the users who share an item with it.
"""

import math
from typing import NamedTuple

import numpy as np

from recommender.index.index_arrays import IndexArrays
from recommender.native.arrays import Array
from recommender.native.intrinsics import prefetch
from recommender.native.jit import int64, jit_inline, jit_view, unchecked_kernel
from recommender.native.simd import VECTOR_WIDTH
from recommender.paper.batch_cache import BatchCache, get_launch_groups
from recommender.paper.batch_plan import HASH_BITS, BatchPlan, get_user_row
from recommender.paper.dense_columns import (
    add_row_to_block,
    compute_block_products,
    fill_dense_columns,
    has_block_capacity,
)
from recommender.paper.dot_products import (
    FLOAT32_EXACT_LIMIT,
    DotProductBuffers,
    accumulate_buyer_products,
    add_sparse_products,
    compute_exact_dot_product,
)
from recommender.paper.exact_top_k import ExactTopKBuffers, select_top_k
from recommender.paper.id_sort_keys import IdSortKeys, update_sort_keys
from recommender.paper.prefilter import FLOAT32_EPSILON, ScoreEstimates, TopKPrefilter, prefilter_candidates
from recommender.paper.sparse_columns import fill_sparse_columns
from recommender.structures.ragged_array import RaggedArray
from recommender.structures.top_k import TIE_TOLERANCE, TopK

# Reading and recording one posting costs as much as computing the weights of, or scanning, this many users.
_USERS_WEIGHTED_PER_POSTING = 3
_USERS_SCANNED_PER_POSTING = 10
_PREFETCH_DISTANCE = 32  # users


class NeighbourSearchBuffers(NamedTuple):
    """Scratch buffers for `find_neighbours`."""

    is_pearson: bool
    nearest: TopK  # one longer than the neighbour count, because it usually includes the user
    dense_estimates: ScoreEstimates  # by user
    dot_products: Array  # sparse search: by user; all zero between searches
    overlapping_users: Array  # sparse search: the users whose dot product is not zero
    sparse_estimates: ScoreEstimates  # parallel to `overlapping_users`
    prefilter: TopKPrefilter
    exact_buffers: ExactTopKBuffers

    @classmethod
    def allocate(cls, is_pearson: bool, neighbour_count: int, user_capacity: int) -> NeighbourSearchBuffers:
        """Allocate for finding `neighbour_count` neighbours among up to `user_capacity` users."""
        k = neighbour_count + 1
        return cls(
            is_pearson=is_pearson,
            nearest=TopK.allocate(k),
            dense_estimates=ScoreEstimates.allocate(user_capacity),
            dot_products=np.zeros(user_capacity, np.float32),
            overlapping_users=np.zeros(user_capacity + 1, np.uint32),
            sparse_estimates=ScoreEstimates.allocate(user_capacity),
            prefilter=TopKPrefilter.allocate(k, user_capacity),
            exact_buffers=ExactTopKBuffers.allocate(k, user_capacity),
        )


@unchecked_kernel
def find_neighbours(
    arrays: IndexArrays,
    cache: BatchCache,
    buffers: NeighbourSearchBuffers,
    product_buffers: DotProductBuffers,
    user_sort_keys: IdSortKeys,
    plan: BatchPlan,
    neighbours: Array,
    similarities: Array,
) -> None:
    """Fill one row of `neighbours` and of `similarities` for each of `plan.users`, nearest first."""
    update_sort_keys(user_sort_keys)
    fill_dense_columns(arrays, cache.dense_columns)
    fill_sparse_columns(arrays, cache.dense_columns, cache.launch_groups, cache.sparse_columns)
    n = float(arrays.counters[0].known_item_count) if buffers.is_pearson else 1.0
    user_count = user_sort_keys.state[0].id_count
    # A large batch precomputes the weights of all users. A small one computes them in each sparse search.
    weighted_count = user_count if plan.posting_count * _USERS_WEIGHTED_PER_POSTING > user_count else 0
    _precompute_weights(
        arrays.rating_sums,
        arrays.squared_norms,
        buffers.is_pearson,
        n,
        buffers.dense_estimates,
        weighted_count,
    )

    previous_row = plan.history_override[:0]
    nearest = buffers.nearest
    nearest_size = int64(0)
    block_start = 0
    block_end = 0
    for step in range(len(plan.order)):
        batch_index = plan.order[step]
        user = plan.users[batch_index]
        posting_count = plan.workloads[batch_index] >> HASH_BITS
        _prefetch_next_steps(arrays.rows, plan, step, neighbours, similarities)
        if not posting_count:
            continue

        row = get_user_row(arrays.rows, user, plan.history_override)
        if not _are_rows_equal(row, previous_row):  # An equal row reuses `nearest`.
            scan_count = weighted_count if posting_count * _USERS_SCANNED_PER_POSTING > weighted_count else 0
            if scan_count and len(cache.dense_columns.items):
                if step >= block_end:
                    block_start = step
                    block_end = step + _compute_next_block(arrays, cache, product_buffers, plan, step)
                dot_products = cache.dense_columns.dot_products[step - block_start]
                for other_user in range(0, scan_count if block_end > block_start + 1 else 0, VECTOR_WIDTH):
                    prefetch(dot_products, other_user)
            else:
                dot_products = buffers.dense_estimates.values
                for other_user in range(scan_count):
                    dot_products[other_user] = 0
            candidate_count = _find_candidates(
                arrays, cache, buffers, product_buffers, n, row, dot_products, weighted_count, scan_count
            )
            previous_row = row
            nearest_size = select_top_k(nearest, buffers.exact_buffers, candidate_count, user_sort_keys)

        includes_user = _copy_neighbours(
            nearest, nearest_size, user, neighbours[batch_index], similarities[batch_index]
        )
        if weighted_count and len(row) == 1 and nearest_size == len(nearest.indexes) and not includes_user:
            # No rating is small enough for a row to tie with this one-item row unless the two are parallel.
            # Enough parallel rows have smaller ids, so this user is nobody's neighbour: skip it from now on.
            buffers.dense_estimates.weights[user] = 0


@jit_inline
def _copy_neighbours(nearest: TopK, size: int, user: int, neighbours: Array, similarities: Array) -> bool:
    """Copy the `size` entries of `nearest`, except `user`, to the outputs. Return True if `user` is one."""
    neighbour_count = np.uint64(0)
    includes_user = False
    for rank in range(size):
        other_user = nearest.indexes[rank]
        includes_user |= other_user == user
        if other_user != user and neighbour_count < np.uint64(len(neighbours)):
            neighbours[neighbour_count] = other_user
            similarities[neighbour_count] = nearest.scores[rank]
            neighbour_count += np.uint64(1)
    return includes_user


@jit_view
def _compute_next_block(
    arrays: IndexArrays, cache: BatchCache, product_buffers: DotProductBuffers, plan: BatchPlan, step: int
) -> int:
    """Compute the dense partial dot products of a block that starts at `step`, and return its row count."""
    row_count = int64(0)
    launch_groups = get_launch_groups(arrays, cache)
    while step + row_count < len(plan.order) and has_block_capacity(cache.dense_columns, row_count):
        row = get_user_row(arrays.rows, plan.users[plan.order[step + row_count]], plan.history_override)
        add_row_to_block(
            cache.dense_columns,
            row_count,
            row,
            arrays.time_groups.rating_table,
            launch_groups,
            product_buffers.positions,
        )
        row_count += 1
    compute_block_products(cache.dense_columns, row_count)
    return row_count


@jit_inline
def _prefetch_next_steps(
    rows: RaggedArray, plan: BatchPlan, step: int, neighbours: Array, similarities: Array
) -> None:
    """Prefetch the inputs and outputs that follow `step`, because `plan.order` is not the memory order."""
    if step + 2 < len(plan.order):
        next_batch_index = plan.order[step + 1]
        prefetch(rows.spans, plan.users[plan.order[step + 2]])
        prefetch(get_user_row(rows, plan.users[next_batch_index], plan.history_override), 0)
        prefetch(neighbours, next_batch_index)
        prefetch(similarities, next_batch_index)


@jit_inline
def _are_rows_equal(row: Array, other_row: Array) -> bool:
    if len(row) != len(other_row):
        return False
    position = 0
    while (
        position < len(row)
        and row[position].item == other_row[position].item
        and row[position].group == other_row[position].group
    ):
        position += 1
    return position == len(row)


@jit_view
def _find_candidates(
    arrays: IndexArrays,
    cache: BatchCache,
    buffers: NeighbourSearchBuffers,
    product_buffers: DotProductBuffers,
    n: float,
    row: Array,
    dot_products: Array,
    weighted_count: int,
    scan_count: int,
) -> int:
    """Write the users that can be nearest to `row` to `buffers.exact_buffers`, and return their count.

    `weighted_count` is the user count if all weights are precomputed, and otherwise 0. `scan_count` is the
    user count for a dense search, and 0 for a sparse one. A dense search requires precomputed weights, and
    the dense columns' partial sums in `dot_products`.
    """
    rating_sum = 0.0
    squared_norm = 0.0
    launch_groups = get_launch_groups(arrays, cache)
    for position in range(len(row)):
        rating = arrays.time_groups.rating_table[launch_groups[row[position].item], row[position].group]
        rating_sum += rating
        squared_norm += rating * rating
    row_sum, row_variance = _compute_sum_and_variance(rating_sum, squared_norm, buffers.is_pearson, n)
    if row_variance <= 0:
        return 0

    if scan_count:
        dense_estimates = buffers.dense_estimates
        estimates = ScoreEstimates(dot_products, dense_estimates.weights, dense_estimates.offsets)
        estimate_count = scan_count
        add_sparse_products(arrays, cache, product_buffers, row, dot_products)
    else:
        estimates = buffers.sparse_estimates
        estimate_count = accumulate_buyer_products(
            arrays, cache, product_buffers, row, buffers.dot_products, buffers.overlapping_users
        )
        _gather_sparse_estimates(
            arrays.rating_sums, arrays.squared_norms, buffers, n, estimate_count, weighted_count
        )
    k = len(buffers.nearest.indexes)
    relative_error = len(row) * FLOAT32_EPSILON
    tie_tolerance = TIE_TOLERANCE * math.sqrt(row_variance) / n
    passed_count = prefilter_candidates(
        buffers.prefilter, estimates, estimate_count, row_sum / n, k, relative_error, tie_tolerance
    )

    exact_buffers = buffers.exact_buffers
    positive_count = np.uint64(0)
    for position in range(passed_count):
        candidate = buffers.prefilter.passed[position]
        other_user = np.uint64(candidate if scan_count else buffers.overlapping_users[candidate])
        dot_product = np.float64(estimates.values[candidate])
        if dot_product >= FLOAT32_EXACT_LIMIT:
            dot_product = np.float64(compute_exact_dot_product(arrays, row, int64(other_user)))
        other_sum, other_variance = _compute_sum_and_variance(
            arrays.rating_sums[other_user], arrays.squared_norms[other_user], buffers.is_pearson, n
        )
        covariance = n * dot_product - row_sum * other_sum
        exact_buffers.indexes[positive_count] = other_user
        exact_buffers.scores[positive_count] = covariance / math.sqrt(row_variance * other_variance)
        positive_count += np.uint64((covariance > 0) & (other_variance > 0))
    return int64(positive_count)


@jit_inline
def _gather_sparse_estimates(
    rating_sums: Array,
    squared_norms: Array,
    buffers: NeighbourSearchBuffers,
    n: float,
    overlap_count: int,
    weighted_count: int,
) -> None:
    """Fill `buffers.sparse_estimates` for `overlap_count` users, and zero their `buffers.dot_products`."""
    sparse_estimates = buffers.sparse_estimates
    dense_estimates = buffers.dense_estimates
    for position in range(overlap_count):
        user = np.uint64(buffers.overlapping_users[position])
        sparse_estimates.values[position] = buffers.dot_products[user]
        buffers.dot_products[user] = 0
        if weighted_count:
            sparse_estimates.weights[position] = dense_estimates.weights[user]
            if buffers.is_pearson:
                sparse_estimates.offsets[position] = dense_estimates.offsets[user]
    for position in range(0 if weighted_count else overlap_count):
        user = np.uint64(buffers.overlapping_users[position])
        prefetch_position = np.uint64(min(position + _PREFETCH_DISTANCE, overlap_count - 1))
        prefetch_user = buffers.overlapping_users[prefetch_position]
        prefetch(squared_norms, prefetch_user)
        if buffers.is_pearson:
            prefetch(rating_sums, prefetch_user)
        rating_sum = rating_sums[user] if buffers.is_pearson else 0.0
        _store_weight(rating_sum, squared_norms[user], buffers.is_pearson, n, sparse_estimates, position)


@jit_inline
def _compute_sum_and_variance(
    rating_sum: float, squared_norm: float, is_pearson: bool, n: float
) -> tuple[float, float]:
    """Return s and n q - s² of the module's formula."""
    if is_pearson:
        return rating_sum, n * squared_norm - rating_sum * rating_sum
    return 0.0, squared_norm


@jit_inline
def _precompute_weights(
    rating_sums: Array,
    squared_norms: Array,
    is_pearson: bool,
    n: float,
    estimates: ScoreEstimates,
    user_count: int,
) -> None:
    for user in range(user_count):
        _store_weight(rating_sums[user], squared_norms[user], is_pearson, n, estimates, user)


@jit_inline
def _store_weight(
    rating_sum: float,
    squared_norm: float,
    is_pearson: bool,
    n: float,
    estimates: ScoreEstimates,
    position: int,
) -> None:
    """Write a user's weight, or 0 without variance, and Pearson offset to `estimates` at `position`."""
    _, variance = _compute_sum_and_variance(rating_sum, squared_norm, is_pearson, n)
    weight = np.float32(variance > 0) / np.sqrt(np.float32(max(variance, 1.0)))
    estimates.weights[position] = weight
    if is_pearson:
        estimates.offsets[position] = np.float32(rating_sum) * weight
