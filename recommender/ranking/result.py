"""The result type of every ranker, and its conversion to Python lists."""

from typing import Any, NamedTuple

import numpy as np

from recommender.native.arrays import Array
from recommender.native.jit import jit_inline
from recommender.structures.top_k import TopK
from recommender.structures.vocabulary import UNKNOWN

REASONS = np.array(["neighbours", "trending", "bought_together", "buy_again", "new"], object)
# Reason codes, which are indexes into REASONS.
NEIGHBOURS = 0
TRENDING = 1
BOUGHT_TOGETHER = 2
BUY_AGAIN = 3
NEW = 4


class Ranking(NamedTuple):
    """Matrices with one row for each requested user, best entry first.

    Short rows are padded with UNKNOWN in `neighbours`, `items` and `causes`, and with 0 in the others.
    """

    neighbours: Array  # user indexes
    similarities: Array
    items: Array  # item indexes
    scores: Array
    reasons: Array  # indexes into REASONS
    causes: Array  # the user's item that led to each entry, or UNKNOWN

    @classmethod
    def allocate(cls, user_count: int, neighbour_count: int, top: int) -> Ranking:
        """Return `user_count` empty rows with capacity for `neighbour_count` neighbours and `top` items."""
        return cls(
            neighbours=_allocate_index_matrix(user_count, neighbour_count),
            similarities=np.zeros((user_count, neighbour_count)),
            items=_allocate_index_matrix(user_count, top),
            scores=np.zeros((user_count, top)),
            reasons=np.zeros((user_count, top), np.uint8),  # NEIGHBOURS
            causes=_allocate_index_matrix(user_count, top),
        )

    def select_rows(self, rows: Array) -> Ranking:
        """Return a copy of the rows that `rows`, an index array or a mask, selects."""
        return Ranking(*(matrix[rows] for matrix in self))

    def to_lists(self, item_ids: Array) -> list[list[list[Any]]]:
        """Return item ids, scores, reason names and cause ids, each as one unpadded list for each user.

        `item_ids` maps an item index to its id, and UNKNOWN to None.
        """
        return to_unpadded_lists(
            self.items, item_ids[self.items], self.scores, REASONS[self.reasons], item_ids[self.causes]
        )


def _allocate_index_matrix(row_count: int, column_count: int) -> Array:
    indexes = np.empty((row_count, column_count), np.int32)
    indexes.fill(UNKNOWN)  # np.full is several times slower for small arrays.
    return indexes


def to_unpadded_lists(indexes: Array, *matrices: Array) -> list[list[list[Any]]]:
    """Convert each of `matrices` to nested lists, truncating each row at its first UNKNOWN in `indexes`."""
    nested_lists = [matrix.tolist() for matrix in matrices]
    short_rows = (indexes[:, -1] == UNKNOWN).nonzero()[0]
    for row in short_rows.tolist():
        length = indexes[row].tolist().index(UNKNOWN)
        for rows in nested_lists:
            del rows[row][length:]
    return nested_lists


@jit_inline
def copy_top_k(top_k: TopK, size: int, indexes: Array, scores: Array) -> None:
    """Copy the first `size` entries of `top_k` to `indexes` and `scores`."""
    for rank in range(size):
        index = top_k.indexes[rank]
        score = top_k.scores[rank]
        indexes[rank] = index
        scores[rank] = score
