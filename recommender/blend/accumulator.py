"""Sparse sums by item or user for one list. Slots are assigned in order of first use, so sums are dense."""

from typing import NamedTuple

import numpy as np

from recommender.native.arrays import Array
from recommender.native.intrinsics import ACCUMULATOR_ROW_WIDTH, accumulate_row
from recommender.native.jit import int64, jit_inline
from recommender.native.simd import VECTOR_WIDTH, allocate_aligned_zeros, broadcast, load_vector, store_vector

# A slot's row holds its sums, then the contribution key of its largest single contribution.
SUMS_PER_SLOT = ACCUMULATOR_ROW_WIDTH - 1
KEY_COLUMN = SUMS_PER_SLOT
MAX_CAUSES = 1024  # The low bits of a contribution key hold the cause index.
_MIN_TOTAL = 1e-30  # Totals are used as divisors.

assert MAX_CAUSES.bit_count() == 1, "MAX_CAUSES must be a power of two"
assert VECTOR_WIDTH % ACCUMULATOR_ROW_WIDTH == 0, "a vector must hold a whole number of rows"


class SparseAccumulator(NamedTuple):
    """All zero between lists. Slot 0 stands for every index without a slot, and always stays zero."""

    sums: Array  # float32, ACCUMULATOR_ROW_WIDTH values per slot
    keys: Array  # int32 view of `sums`
    causes: Array  # by cause index: the purchased item that caused the contribution
    lane_totals: Array  # scratch for `compute_column_totals`

    @classmethod
    def allocate(cls, slot_count: int) -> SparseAccumulator:
        """Return an accumulator of `slot_count` slots, padded for vector loads."""
        sums = allocate_aligned_zeros(slot_count * ACCUMULATOR_ROW_WIDTH + VECTOR_WIDTH)
        return cls(
            sums=sums,
            keys=sums.view(np.int32),
            causes=np.zeros(MAX_CAUSES, np.uint32),
            lane_totals=allocate_aligned_zeros(VECTOR_WIDTH),
        )


@jit_inline
def get_or_assign_slot(
    slot: np.uint64, index: np.uint32, slot_indexes: Array, slot_count: np.uint64
) -> tuple[np.uint64, np.uint64]:
    """Return the slot of `index`, which is newly assigned if `slot` is 0, and the updated `slot_count`.

    To avoid a branch, `slot_indexes[slot_count]` is always written, so the array needs one extra entry.
    """
    is_new = np.uint64(slot == 0)
    slot_indexes[slot_count] = index
    return slot + (slot_count & np.uint64(-int64(is_new))), slot_count + is_new


@jit_inline
def encode_contribution_key(contribution: np.float32, cause_index: int) -> np.int32:
    """Return a key that orders by `contribution`. Among ties, the lowest `cause_index` is largest."""
    high_bits = np.float32(contribution).view(np.int32) & -MAX_CAUSES
    return np.int32(high_bits | (MAX_CAUSES - 1 - cause_index))


@jit_inline
def get_cause(accumulator: SparseAccumulator, slot: int) -> int:
    """Return the item that caused the largest single contribution to `slot`."""
    key = accumulator.keys[slot * ACCUMULATOR_ROW_WIDTH + KEY_COLUMN]
    return int64(accumulator.causes[MAX_CAUSES - 1 - key % MAX_CAUSES])


@jit_inline
def zero_slot_sums(accumulator: SparseAccumulator, slot: int) -> None:
    """Set the sums of `slot` to zero, and keep its contribution key."""
    sums = accumulator.sums
    offset = slot * ACCUMULATOR_ROW_WIDTH
    accumulate_row(sums, slot, (-sums[offset], -sums[offset + 1], -sums[offset + 2]), np.int32(0))


@jit_inline
def compute_column_totals(accumulator: SparseAccumulator, slot_count: int, totals: Array) -> None:
    """Write each sum's total over the first `slot_count` slots to `totals`. No total is zero."""
    vector_total = broadcast(np.float32(0))
    for start in range(0, slot_count * ACCUMULATOR_ROW_WIDTH, VECTOR_WIDTH):
        vector_total = vector_total + load_vector(accumulator.sums, start)
    store_vector(accumulator.lane_totals, 0, vector_total)
    for column in range(SUMS_PER_SLOT):
        totals[column] = _MIN_TOTAL
        for lane in range(column, VECTOR_WIDTH, ACCUMULATOR_ROW_WIDTH):
            totals[column] += accumulator.lane_totals[lane]


@jit_inline
def clear_slots(accumulator: SparseAccumulator, slot_count: int) -> None:
    """Zero the sums and keys of the first `slot_count` slots."""
    for offset in range(slot_count * ACCUMULATOR_ROW_WIDTH):
        accumulator.sums[offset] = 0
