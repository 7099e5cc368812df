"""Compact copies of parts of the index, built for one batch if it reads them often enough to gain."""

from typing import NamedTuple

import numpy as np

from recommender.index.index_arrays import IndexArrays
from recommender.native.arrays import Array
from recommender.native.jit import jit_view
from recommender.paper.dense_columns import NO_DENSE_COLUMNS, DenseColumns
from recommender.paper.sparse_columns import NO_SPARSE_COLUMNS, SparseColumns

# The cost of building a cache, in units of reading one posting.
_FIXED_COST = 40_000
_COST_PER_ITEM = 40


class BatchCache(NamedTuple):
    """The copies for one batch. A field is empty if building it would cost more than it saves."""

    launch_groups: Array  # by item
    dense_columns: DenseColumns
    sparse_columns: SparseColumns

    @classmethod
    def allocate(
        cls, arrays: IndexArrays, user_count: int, item_count: int, batch_size: int, posting_count: int
    ) -> BatchCache:
        """Allocate for `batch_size` of the index's `user_count` users, who read `posting_count` postings.

        `find_neighbours` fills the columns.
        """
        if batch_size == 1 or posting_count <= _FIXED_COST + item_count * _COST_PER_ITEM:
            return _EMPTY_CACHE
        dense_columns = DenseColumns.allocate(arrays, user_count, item_count, batch_size)
        sparse_columns = SparseColumns.allocate(arrays, dense_columns, user_count, batch_size)
        return cls(arrays.items["group"][:item_count].copy(), dense_columns, sparse_columns)


_EMPTY_CACHE = BatchCache(np.zeros(0, np.uint8), NO_DENSE_COLUMNS, NO_SPARSE_COLUMNS)


@jit_view
def get_launch_groups(arrays: IndexArrays, cache: BatchCache) -> Array:
    """Return each item's launch group, from `cache` if it has a copy and otherwise from `arrays`.

    Both sources have the type of a strided array, so loops over the result need no branch.
    """
    cached_groups = cache.launch_groups
    return cached_groups if len(cached_groups) else arrays.items["group"]
