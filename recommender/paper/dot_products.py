"""Dot products of one user's row with all other rows, in float32.

Ratings are stored as integers, so a result below 2**24 is exact.
"""

from typing import NamedTuple

import numpy as np

from recommender.index.index_arrays import IndexArrays, get_rating
from recommender.native.arrays import Array
from recommender.native.intrinsics import prefetch
from recommender.native.jit import int64, jit_inline
from recommender.paper.batch_cache import BatchCache, get_launch_groups
from recommender.paper.dense_columns import NO_COLUMN
from recommender.paper.sparse_columns import add_sparse_column_products
from recommender.structures.ragged_array import get_entries

FLOAT32_EXACT_LIMIT = 2.0**24
_PREFETCHES_PER_ITEM = 5  # evenly spaced over the item's buyer list


class DotProductBuffers(NamedTuple):
    """A lookup table and a scratch buffer for computing one row's dot products."""

    rating_products: Array  # by the item's launch group, then the purchase groups of the two users
    positions: Array  # scratch buffer for positions in the row

    @classmethod
    def allocate(cls, rating_table: Array, item_capacity: int) -> DotProductBuffers:
        """Precompute the products of `rating_table`, and allocate for rows of up to `item_capacity` items."""
        rating_products = (rating_table[:, :, None] * rating_table[:, None, :]).astype(np.float32)
        return cls(rating_products, np.zeros(item_capacity + 1, np.uint32))


@jit_inline
def add_sparse_products(
    arrays: IndexArrays, cache: BatchCache, buffers: DotProductBuffers, row: Array, dot_products: Array
) -> None:
    """Add the terms of the items in `row` that have no dense column to `dot_products`, indexed by user."""
    column_offsets = cache.dense_columns.column_offsets
    launch_groups = get_launch_groups(arrays, cache)
    positions = buffers.positions
    sparse_count = np.uint64(0)
    for position in range(len(row)):
        positions[sparse_count] = position
        sparse_count += np.uint64(len(column_offsets) == 0 or column_offsets[row[position].item] == NO_COLUMN)
    if len(cache.sparse_columns.item_offsets):
        add_sparse_column_products(
            cache.sparse_columns,
            row,
            positions[:sparse_count],
            arrays.time_groups.rating_table,
            launch_groups,
            dot_products,
        )
        return

    for sparse_index in range(int64(sparse_count)):
        prefetch(arrays.buyers.spans, row[positions[sparse_index]].item)
    for sparse_index in range(int64(sparse_count)):
        buyers = get_entries(arrays.buyers, int64(row[positions[sparse_index]].item))
        for step in range(_PREFETCHES_PER_ITEM):
            prefetch(buyers, np.uint64(max(len(buyers) - 1, 0) * step // (_PREFETCHES_PER_ITEM - 1)))
    for sparse_index in range(int64(sparse_count)):
        entry = row[positions[sparse_index]]
        buyers = get_entries(arrays.buyers, int64(entry.item))
        products = buffers.rating_products[launch_groups[entry.item], entry.group]
        for posting in range(len(buyers)):
            dot_products[buyers[posting].user] += products[buyers[posting].group]


@jit_inline
def accumulate_buyer_products(
    arrays: IndexArrays,
    cache: BatchCache,
    buffers: DotProductBuffers,
    row: Array,
    dot_products: Array,
    overlapping_users: Array,
) -> int:
    """Accumulate the dot products of `row` in `dot_products`, which is indexed by user and must be all zero.

    Write the users who share an item with `row` to `overlapping_users`, and return their count.
    """
    user_count = np.uint64(0)
    launch_groups = get_launch_groups(arrays, cache)
    for position in range(len(row)):
        products = buffers.rating_products[launch_groups[row[position].item], row[position].group]
        buyers = get_entries(arrays.buyers, int64(row[position].item))
        for posting in range(len(buyers)):
            other_user = buyers[posting].user
            product = products[buyers[posting].group]
            partial_sum = dot_products[other_user]
            overlapping_users[user_count] = other_user
            dot_products[other_user] = partial_sum + product
            user_count += np.uint64(partial_sum == 0)
    return int64(user_count)


@jit_inline
def compute_exact_dot_product(arrays: IndexArrays, row: Array, other_user: int) -> float:
    """Return the float64 dot product of `row` and the row of `other_user`. Both must be sorted by item."""
    other_row = get_entries(arrays.rows, other_user)
    other_position = 0
    dot_product = 0.0
    for position in range(len(row)):
        item = row[position].item
        while other_position < len(other_row) and other_row[other_position].item < item:
            other_position += 1
        if other_position < len(other_row) and other_row[other_position].item == item:
            rating = get_rating(arrays, item, row[position].group)
            other_rating = get_rating(arrays, item, other_row[other_position].group)
            dot_product += rating * other_rating
    return dot_product
