"""A compressed sparse column copy of the items that have no dense column, built for one batch.

These items have short buyer lists, so a loop over each list would mispredict its exit branch. Instead, the
lists of a row's items are concatenated in a queue, in fixed-size chunks, and then added in a single loop.
"""

from typing import NamedTuple

import numpy as np

from recommender.index.index_arrays import IndexArrays
from recommender.native.arrays import Array
from recommender.native.intrinsics import prefetch
from recommender.native.jit import int64, jit_inline
from recommender.native.simd import VECTOR_WIDTH, broadcast, load_vector, store_vector
from recommender.paper.dense_columns import NO_COLUMN, DenseColumns
from recommender.structures.ragged_array import get_entries

_MAX_USERS = 1 << 16  # User indexes are stored as uint16.
_MAX_POSTINGS = 1 << 22
_MIN_BATCH_FRACTION = 1 / 4  # of all users
_CHUNK_SIZE = 2 * VECTOR_WIDTH
_QUEUE_CAPACITY = 2048


class SparseColumns(NamedTuple):
    """The postings of one batch, and a queue of terms that are still to be added to dot products."""

    item_offsets: Array  # by item: its first index in `users` and `ratings`
    users: Array
    ratings: Array
    queued_users: Array
    queued_products: Array

    @classmethod
    def allocate(
        cls, arrays: IndexArrays, dense_columns: DenseColumns, user_count: int, batch_size: int
    ) -> SparseColumns:
        """Allocate for `batch_size` of `user_count` users, or return NO_SPARSE_COLUMNS if that gains nothing.

        The copy saves time if rows are long, which is also when `dense_columns` uses blocks of several rows.
        """
        uses_blocks = len(dense_columns.dot_products) > 1
        if not uses_blocks or user_count > _MAX_USERS or batch_size < user_count * _MIN_BATCH_FRACTION:
            return NO_SPARSE_COLUMNS
        buyer_counts = arrays.buyers.get_lengths(slice(len(dense_columns.column_offsets)))
        posting_count = int(buyer_counts.sum() - buyer_counts[dense_columns.items].sum())
        if posting_count > _MAX_POSTINGS:
            return NO_SPARSE_COLUMNS
        return _allocate_columns(len(buyer_counts) + 1, posting_count + _CHUNK_SIZE, _QUEUE_CAPACITY)


def _allocate_columns(offset_count: int, posting_capacity: int, queue_capacity: int) -> SparseColumns:
    return SparseColumns(
        item_offsets=np.zeros(offset_count, np.uint32),
        users=np.zeros(posting_capacity, np.uint16),
        ratings=np.zeros(posting_capacity, np.uint8),
        queued_users=np.zeros(queue_capacity, np.uint16),
        queued_products=np.zeros(queue_capacity, np.float32),
    )


NO_SPARSE_COLUMNS = _allocate_columns(0, 0, 0)


@jit_inline
def fill_sparse_columns(
    arrays: IndexArrays, dense_columns: DenseColumns, launch_groups: Array, columns: SparseColumns
) -> None:
    """Copy the postings of the items that have no column in `dense_columns` to `columns`."""
    end = np.uint64(0)
    for item in range(len(columns.item_offsets) - 1):
        buyers = get_entries(arrays.buyers, item)
        ratings = arrays.time_groups.rating_table[launch_groups[item]]
        for posting in range(len(buyers) if dense_columns.column_offsets[item] == NO_COLUMN else 0):
            user = buyers[posting].user
            rating = ratings[buyers[posting].group]
            columns.users[end] = user
            columns.ratings[end] = rating
            end += np.uint64(1)
        columns.item_offsets[item + 1] = end


@jit_inline
def add_sparse_column_products(
    columns: SparseColumns,
    row: Array,
    positions: Array,
    rating_table: Array,
    launch_groups: Array,
    dot_products: Array,
) -> None:
    """Add the terms of the items at `positions` in `row` to `dot_products`, which is indexed by user."""
    for sparse_index in range(len(positions)):
        item_offset = columns.item_offsets[row[positions[sparse_index]].item]
        prefetch(columns.users, item_offset)
        prefetch(columns.users, item_offset + np.uint32(_CHUNK_SIZE - 1))
        prefetch(columns.ratings, item_offset)

    queue_size = int64(0)
    for sparse_index in range(len(positions)):
        entry = row[positions[sparse_index]]
        start = int64(columns.item_offsets[entry.item])
        end = int64(columns.item_offsets[entry.item + np.uint32(1)])
        rating = broadcast(np.float32(rating_table[launch_groups[entry.item], entry.group]))
        while start < end:
            if queue_size + _CHUNK_SIZE > len(columns.queued_users):
                queue_size = _drain_queue(columns, queue_size, dot_products)
            # A whole chunk is copied, but `queue_size` advances only over this item's postings.
            for offset in range(0, _CHUNK_SIZE, VECTOR_WIDTH):
                users = load_vector(columns.users, start + offset)
                store_vector(columns.queued_users, queue_size + offset, users)
                products = rating * load_vector(columns.ratings, start + offset)
                store_vector(columns.queued_products, queue_size + offset, products)
            queue_size += min(end - start, _CHUNK_SIZE)
            start += _CHUNK_SIZE
    _drain_queue(columns, queue_size, dot_products)


@jit_inline
def _drain_queue(columns: SparseColumns, queue_size: int, dot_products: Array) -> int:
    """Add the queued products to `dot_products`, and return the new queue size, 0."""
    for position in range(queue_size):
        dot_products[columns.queued_users[position]] += columns.queued_products[position]
    return int64(0)
