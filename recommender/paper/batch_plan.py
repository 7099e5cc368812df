"""The estimated cost and the processing order of a batch of users.

A posting is one entry in an item's buyer list. The cost of a user's neighbour search is the number of
postings of all the items in the user's row.
"""

from typing import NamedTuple

import numpy as np

from recommender.index.index_arrays import IndexArrays
from recommender.native.arrays import Array
from recommender.native.jit import int64, jit_view, unchecked_kernel
from recommender.structures.ragged_array import RaggedArray, get_entries
from recommender.structures.vocabulary import UNKNOWN

HASH_BITS = 20
_HASH_MASK = (1 << HASH_BITS) - 1
_HASH_MULTIPLIER = 31
_HASH_ITEM_MULTIPLIER = 17
_MAX_SAMPLED_ENTRIES = 32  # of each row
# Short rows often have duplicates. A batch is sorted if more than this fraction of its rows is short.
_MAX_SHORT_ROW_LENGTH = 2
_SHORT_ROW_FRACTION_TO_SORT = 1 / 8


class BatchPlan(NamedTuple):
    """The users of one ranking call, with their workloads."""

    users: Array
    history_override: Array  # If not empty, this row replaces the user's stored row.
    workloads: Array  # parallel to `users`: estimated posting count << HASH_BITS | row hash
    order: Array  # a permutation of the batch; sorting it by workload makes equal rows adjacent
    posting_count: int  # the estimate for the whole batch

    @classmethod
    def build(cls, arrays: IndexArrays, users: Array, history_override: Array) -> BatchPlan:
        """Plan the ranking of `users`, an array of user indexes of any integer type and layout."""
        users = np.ascontiguousarray(users, np.int64)
        workloads = np.empty(len(users), np.int64)
        posting_count, short_row_count = _estimate_workloads(
            arrays.rows, arrays.buyers, users, history_override, workloads
        )
        are_duplicates_likely = short_row_count > len(users) * _SHORT_ROW_FRACTION_TO_SORT
        order = workloads.argsort() if are_duplicates_likely else np.arange(len(users))
        return cls(users, history_override, workloads, order, posting_count)


@jit_view
def get_user_row(rows: RaggedArray, user: int, history_override: Array) -> Array:
    """Return `history_override` if it has entries or `user` is UNKNOWN, and otherwise the stored row."""
    return history_override if len(history_override) or user == UNKNOWN else get_entries(rows, user)


@unchecked_kernel
def _estimate_workloads(
    rows: RaggedArray, buyers: RaggedArray, users: Array, history_override: Array, workloads: Array
) -> tuple[int, int]:
    """Fill `workloads` from a sample of each row. Return the total posting count and the short row count."""
    total_posting_count = 0
    short_row_count = 0
    for batch_index in range(len(users)):
        row = get_user_row(rows, users[batch_index], history_override)
        posting_count = 0
        row_hash = 0
        stride = len(row) // _MAX_SAMPLED_ENTRIES + 1
        for position in range(0, len(row), stride):
            entry = row[position]
            posting_count += max(int64(buyers.spans[entry.item].length), 1) * stride
            row_hash = (
                row_hash * _HASH_MULTIPLIER + int64(entry.item) * _HASH_ITEM_MULTIPLIER + int64(entry.group)
            )
        workloads[batch_index] = (posting_count << HASH_BITS) | (row_hash & _HASH_MASK)
        total_posting_count += posting_count
        short_row_count += len(row) <= _MAX_SHORT_ROW_LENGTH
    return total_posting_count, short_row_count
