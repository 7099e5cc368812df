"""Dense rating columns of popular items, one byte for each user.

Adding such a column with SIMD is faster than iterating over the item's postings. The columns are built for
one batch, if it reads them often enough. Two techniques reduce the work further:

- A column group holds columns to which one row gives the same rating. They are summed as bytes, and then
  multiplied by that rating once.
- A block holds several rows whose dot products are computed together, so that columns too large for the
  CPU cache are fetched once for the whole block.
"""

import math
from typing import NamedTuple

import numpy as np

from recommender.index.index_arrays import IndexArrays
from recommender.native.arrays import Array
from recommender.native.intrinsics import prefetch
from recommender.native.jit import int64, jit_inline
from recommender.native.simd import (
    CACHE_LINE_BYTES,
    VECTOR_WIDTH,
    allocate_aligned_zeros,
    broadcast_cache_line,
    load_cache_line,
    store_vector,
)
from recommender.structures.ragged_array import get_entries

NO_COLUMN = 0  # The offset of an all-zero column.
_MAX_COLUMN_BYTES = 16 << 20  # of all columns together
_MAX_BLOCK_ELEMENTS = 1 << 19
_CPU_CACHE_BYTES = 1 << 20
_MAX_UINT8 = 255
_SLOTS_PER_GROUP = 7
_MIN_COLUMNS_PER_BLOCK_ROW = 24
# Costs, in units of reading one posting.
_BUYER_LIST_LOOKUP_COST = 20
_BYTE_READ_COST = 1 / 32
_BYTE_BUILD_COST = 1 / 4

_COLUMN_GROUP = np.dtype([("offsets", "u4", _SLOTS_PER_GROUP), ("rating", "f4")])
_OPEN_COLUMN_GROUP = np.dtype([("group_index", "i8"), ("free_slots", "i8")])


class DenseColumns(NamedTuple):
    """The columns of one batch, and the scratch buffers of the current block of rows."""

    items: Array  # the items that have a column
    column_offsets: Array  # by item: the offset of its column in `ratings`, or NO_COLUMN
    ratings: Array
    column_stride: int  # bytes from one column to the next
    line_stride: int  # bytes from one cache line of a column to its next
    column_group_size: int  # the number of ratings whose sum always fits in a byte
    open_column_groups: Array  # by launch group and purchase group: the column group being filled
    column_groups: Array  # of all rows in the block
    row_offsets: Array  # by block row: its first index in `column_groups`
    dot_products: Array  # by block row and user

    @classmethod
    def allocate(cls, arrays: IndexArrays, user_count: int, item_count: int, batch_size: int) -> DenseColumns:
        """Allocate the zeroed columns that save time for a batch of `batch_size` of `user_count` users."""
        column_length = _compute_column_length(user_count)
        rating_table = arrays.time_groups.rating_table
        group_size = min(_MAX_UINT8 // int(max(rating_table.flat)), _SLOTS_PER_GROUP)
        max_column_count = _MAX_COLUMN_BYTES // column_length - 1  # The all-zero column takes one.
        if not group_size or max_column_count < 1:
            return NO_DENSE_COLUMNS

        buyer_counts = arrays.buyers.get_lengths(slice(item_count))
        batch_fraction = min(batch_size / user_count, 1)
        break_even_count = _compute_break_even_buyer_count(column_length, batch_fraction, group_size)
        items = (buyer_counts > break_even_count).nonzero()[0]
        if not len(items):
            return NO_DENSE_COLUMNS
        if len(items) > max_column_count:
            items = items[buyer_counts[items].argsort()[-max_column_count:]]

        column_count = len(items) + 1
        byte_count = column_length * column_count
        columns_per_row = 0
        if byte_count > _CPU_CACHE_BYTES:
            columns_per_row = int(buyer_counts[items].sum()) // user_count
        block_size = 1
        if columns_per_row >= _MIN_COLUMNS_PER_BLOCK_ROW:
            block_size = max(min(_MAX_BLOCK_ELEMENTS // column_length, batch_size), 1)

        if block_size > 1:  # A block reads the same cache line of nearly every column, so interleave them.
            column_stride = CACHE_LINE_BYTES
            line_stride = column_count * CACHE_LINE_BYTES
        else:  # A single row reads a few whole columns, so keep each contiguous.
            column_stride = column_length
            line_stride = CACHE_LINE_BYTES
        return cls(
            items=items,
            column_offsets=np.zeros(item_count, np.uint32),
            ratings=allocate_aligned_zeros(byte_count, np.uint8),
            column_stride=column_stride,
            line_stride=line_stride,
            column_group_size=group_size,
            open_column_groups=np.zeros(rating_table.shape, _OPEN_COLUMN_GROUP),
            column_groups=np.zeros(len(items) + block_size * columns_per_row, _COLUMN_GROUP),
            row_offsets=np.zeros(block_size + 1, np.int64),
            dot_products=allocate_aligned_zeros(block_size * column_length).reshape(block_size, -1),
        )


NO_DENSE_COLUMNS = DenseColumns(
    items=np.zeros(0, np.int64),
    column_offsets=np.zeros(0, np.uint32),
    ratings=np.zeros(0, np.uint8),
    column_stride=0,
    line_stride=0,
    column_group_size=0,
    open_column_groups=np.zeros((0, 0), _OPEN_COLUMN_GROUP),
    column_groups=np.zeros(0, _COLUMN_GROUP),
    row_offsets=np.zeros(0, np.int64),
    dot_products=np.zeros((0, 0), np.float32),
)


def _compute_column_length(user_count: int) -> int:
    """Return the bytes of a column, including one vector of padding for the prefilter.

    The number of cache lines is odd, which distributes the columns over the CPU's cache sets.
    """
    line_count = math.ceil((user_count + VECTOR_WIDTH) / CACHE_LINE_BYTES)
    return (line_count | 1) * CACHE_LINE_BYTES


def _compute_break_even_buyer_count(column_length: int, batch_fraction: float, group_size: int) -> int:
    """Return the buyer count b above which a column saves more than it costs.

    The column is read b * `batch_fraction` times, and each read saves b - read_cost. Building it costs
    b + build_cost. The result is the positive root of the resulting quadratic equation.
    """
    read_cost = (
        column_length * _BYTE_READ_COST * math.sqrt(_SLOTS_PER_GROUP / group_size) - _BUYER_LIST_LOOKUP_COST
    )
    build_cost = column_length * _BYTE_BUILD_COST
    vertex = (read_cost + 1 / batch_fraction) / 2
    return int(vertex + math.sqrt(vertex * vertex + build_cost / batch_fraction))


@jit_inline
def fill_dense_columns(arrays: IndexArrays, columns: DenseColumns) -> None:
    """Assign a column to each of `columns.items`, and write its buyers' ratings to it."""
    for column_index in range(len(columns.items)):
        item = columns.items[column_index]
        buyers = get_entries(arrays.buyers, item)
        ratings = arrays.time_groups.rating_table[arrays.items[item].group]
        columns.column_offsets[item] = (column_index + 1) * columns.column_stride
        column = columns.ratings[columns.column_offsets[item] :]
        for posting in range(len(buyers)):
            user = int64(buyers[posting].user)
            offset = np.uint64(user // CACHE_LINE_BYTES * columns.line_stride + user % CACHE_LINE_BYTES)
            column[offset] = ratings[buyers[posting].group]


@jit_inline
def has_block_capacity(columns: DenseColumns, row_count: int) -> bool:
    """Return True if a block of `row_count` rows can take one more row, whatever its items."""
    free_group_count = len(columns.column_groups) - columns.row_offsets[row_count]
    return bool(row_count < len(columns.dot_products) and free_group_count >= len(columns.items))


@jit_inline
def add_row_to_block(
    columns: DenseColumns,
    row_count: int,
    row: Array,
    rating_table: Array,
    launch_groups: Array,
    positions: Array,
) -> None:
    """Append the column groups of `row` to a block of `row_count` rows. `positions` is a scratch buffer."""
    dense_count = np.uint64(0)
    group_count = columns.row_offsets[row_count]
    for position in range(len(row)):
        positions[dense_count] = position
        dense_count += np.uint64(columns.column_offsets[row[position].item] != NO_COLUMN)
    for launch_group in range(rating_table.shape[0]):
        for purchase_group in range(rating_table.shape[1]):
            columns.open_column_groups[launch_group, purchase_group].free_slots = 0

    for dense_index in range(int64(dense_count)):
        entry = row[positions[dense_index]]
        open_group = columns.open_column_groups[launch_groups[entry.item], entry.group]
        if not open_group.free_slots:
            for slot in range(_SLOTS_PER_GROUP):
                columns.column_groups[group_count].offsets[slot] = NO_COLUMN
            columns.column_groups[group_count].rating = rating_table[launch_groups[entry.item], entry.group]
            open_group.group_index = group_count
            open_group.free_slots = columns.column_group_size
            group_count += 1
        open_group.free_slots -= 1
        column_offset = columns.column_offsets[entry.item]
        columns.column_groups[open_group.group_index].offsets[open_group.free_slots] = column_offset
    columns.row_offsets[row_count + 1] = group_count


@jit_inline
def compute_block_products(columns: DenseColumns, row_count: int) -> None:
    """Set the first `row_count` rows of `columns.dot_products` to the dense items' partial dot products."""
    for line in range(columns.dot_products.shape[1] // CACHE_LINE_BYTES):
        line_offset = line * columns.line_stride
        # Prefetch this line of every column if the block reads most columns and they are interleaved.
        slot_count = columns.row_offsets[row_count] * _SLOTS_PER_GROUP
        if slot_count > len(columns.items) and columns.line_stride > CACHE_LINE_BYTES:
            for prefetch_offset in range(line_offset, line_offset + columns.line_stride, CACHE_LINE_BYTES):
                prefetch(columns.ratings, np.uint64(prefetch_offset))
        for block_row in range(row_count):
            total = broadcast_cache_line(np.float32(0))
            for group_index in range(columns.row_offsets[block_row], columns.row_offsets[block_row + 1]):
                group = columns.column_groups[np.uint64(group_index)]
                ratings = load_cache_line(columns.ratings, line_offset + group.offsets[0])
                for slot in range(1, _SLOTS_PER_GROUP):
                    ratings = ratings + load_cache_line(columns.ratings, line_offset + group.offsets[slot])
                total = total + broadcast_cache_line(group.rating) * ratings
            store_vector(columns.dot_products[block_row], line * CACHE_LINE_BYTES, total)
