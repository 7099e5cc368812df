"""The paper's user-item rating matrix as a SciPy sparse array."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from recommender.index.index import Index
from recommender.native.arrays import Array


class RatingMatrix(NamedTuple):
    """`matrix[row, column]` is the rating of `user_ids[row]` for `item_ids[column]`. Both ids are sorted."""

    matrix: csr_array
    user_ids: Array
    item_ids: Array


def build_rating_matrix(index: Index) -> RatingMatrix:
    """Return a copy of the ratings in `index`: a row per buyer, and a column per launched or bought item."""
    users = np.flatnonzero(index.arrays.rows.get_lengths(slice(len(index.users))))
    users = users[np.argsort(index.users.ids[users])]
    rated_items, ratings, row_lengths = index.get_rows(users)
    items = np.flatnonzero(index.arrays.items["known"][: len(index.items)])
    items = items[np.argsort(index.items.ids[items])]
    column_by_item = np.zeros(len(index.items), np.int32)
    column_by_item[items] = np.arange(len(items))
    row_offsets = np.append(0, row_lengths.cumsum(dtype=np.int64))
    matrix = csr_array((ratings, column_by_item[rated_items], row_offsets), shape=(len(users), len(items)))
    matrix.sort_indices()
    return RatingMatrix(matrix, index.users.ids[users], index.items.ids[items])
