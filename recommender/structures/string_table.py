"""An open-addressing hash table from UTF-8 ids to dense indexes, with no Python object per id.

Kernels take and return batches of ids as one byte array, in which ID_TERMINATOR follows each id.
"""

import secrets
from typing import NamedTuple

import numpy as np

from recommender.native.arrays import Array, allocate_lazy_zeros, ensure_capacity
from recommender.native.intrinsics import prefetch
from recommender.native.jit import gil_kernel, int64, jit_inline, kernel
from recommender.structures.hashing import crc32, siphash

UNKNOWN = -1  # the index of an absent id
ID_TERMINATOR = 0xFF  # never occurs in UTF-8
MAX_IDS = 2**31 - 1

_HASH_KEY_BYTES = 16
_REHASH_BATCH_SIZE = 1024  # ids
_PREFETCH_DISTANCE = 8  # loop iterations


class StringTable(NamedTuple):
    """The table's arrays. The caller tracks the id count."""

    hash_key: Array  # the random SipHash key
    slots: Array  # 1 + an id's index, or 0 if empty. Collisions are resolved by linear probing.
    offsets: Array  # Id `n` is the UTF-8 `text[offsets[n]:offsets[n + 1]]`.
    text: Array
    hashes: Array  # by index: the id's CRC-32
    is_deleted: Array  # by index

    @classmethod
    def empty(cls) -> StringTable:
        """Return a table with no ids and a new hash key."""
        return cls(
            hash_key=np.frombuffer(bytearray(secrets.token_bytes(_HASH_KEY_BYTES)), np.uint64),
            slots=np.zeros(1, np.uint32),
            offsets=np.zeros(1, np.int64),
            text=np.zeros(0, np.uint8),
            hashes=np.zeros(0, np.uint32),
            is_deleted=np.zeros(0, bool),
        )

    def reserve_ids(self, id_count: int, added_count: int, added_bytes: int) -> StringTable:
        """Return a table with the current `id_count` ids, and capacity for `added_count` more.

        `added_bytes` is the total length of the new ids. Raise OverflowError above MAX_IDS.
        """
        total_count = id_count + added_count
        if total_count > MAX_IDS:
            raise OverflowError(f"index capacity exceeded: the maximum is {MAX_IDS:,} user ids or item ids")
        needs_rehash = 3 * total_count > 2 * len(self.slots)  # The maximum load factor is 2/3.
        slots = self.slots
        if needs_rehash:
            slot_count = 1 << (3 * total_count // 2).bit_length()
            slots = allocate_lazy_zeros(slot_count, self.slots.dtype)
        table = StringTable(
            hash_key=self.hash_key,
            slots=slots,
            offsets=ensure_capacity(self.offsets, total_count + 1),
            text=ensure_capacity(self.text, int(self.offsets[id_count]) + added_bytes),
            hashes=ensure_capacity(self.hashes, total_count),
            is_deleted=ensure_capacity(self.is_deleted, total_count),
        )
        if needs_rehash:
            _rehash_ids(table, id_count, np.empty(_REHASH_BATCH_SIZE, np.int64))
        return table


@gil_kernel
def look_up_ids(table: StringTable, query: Array, indexes: Array) -> tuple[int, int]:
    """Write the index of each id in `query` to `indexes`. Return the UNKNOWN ids' count and total bytes."""
    # The first pass stores each id's initial slot in `indexes`, so that the cache misses overlap.
    start = int64(0)
    for position in range(len(indexes)):
        end = _find_terminator(query, start)
        indexes[position] = _compute_initial_slot(table, query, start, end)
        start = end + 1
        prefetch(table.slots, indexes[position])
    start = int64(0)
    unknown_count = 0
    unknown_bytes = 0
    last_position = len(indexes) - 1
    for position in range(len(indexes)):
        # Prefetch in three stages, because each address depends on the previous load: slot, offset, text.
        prefetch(table.slots, indexes[min(position + 4 * _PREFETCH_DISTANCE, last_position)])
        far_slot = indexes[min(position + 2 * _PREFETCH_DISTANCE, last_position)]
        prefetch(table.offsets, int64(table.slots[far_slot]) - 1)
        near_slot = indexes[min(position + _PREFETCH_DISTANCE, last_position)]
        near_index = int64(table.slots[near_slot]) - 1
        prefetch(table.text, table.offsets[max(near_index, 0)])
        end = _find_terminator(query, start)
        slot = _find_slot(table, indexes[position], query, start, end)
        indexes[position] = int64(table.slots[slot]) - 1
        if indexes[position] == UNKNOWN:
            unknown_count += 1
            unknown_bytes += end - start
        start = end + 1
    return unknown_count, unknown_bytes


@gil_kernel
def insert_ids(table: StringTable, id_count: int, query: Array, indexes: Array) -> int:
    """Insert the ids in `query` whose `indexes` are UNKNOWN, update those, and return the new `id_count`.

    The caller must have reserved capacity with `StringTable.reserve_ids`.
    """
    start = int64(0)
    for position in range(len(indexes)):
        end = _find_terminator(query, start)
        if indexes[position] == UNKNOWN:
            slot = _find_slot(table, _compute_initial_slot(table, query, start, end), query, start, end)
            if not table.slots[slot]:  # Otherwise the id occurred earlier in `query`.
                for offset in range(end - start):
                    table.text[table.offsets[id_count] + offset] = query[start + offset]
                table.offsets[id_count + 1] = table.offsets[id_count] + end - start
                table.hashes[id_count] = crc32(query, start, end)
                table.slots[slot] = id_count + 1
                id_count += 1
            indexes[position] = table.slots[slot] - 1
        start = end + 1
    return id_count


@gil_kernel
def decode_ids(table: StringTable, id_count: int, indexes: Array, output: Array) -> int:
    """Write the ids for `indexes` to `output` as far as they fit, and return the bytes that all would need.

    The id is empty for an index that is deleted or outside `range(id_count)`.
    """
    byte_count = 0
    for position in range(len(indexes)):
        prefetch(table.offsets, indexes[min(position + 2 * _PREFETCH_DISTANCE, len(indexes) - 1)])
        upcoming_index = indexes[min(position + _PREFETCH_DISTANCE, len(indexes) - 1)]
        prefetch(table.text, table.offsets[min(max(upcoming_index, 0), id_count)])
        index = indexes[position]
        start = 0
        end = 0
        if 0 <= index < id_count and not table.is_deleted[index]:
            start = table.offsets[index]
            end = table.offsets[index + 1]
        if byte_count + end - start < len(output):
            for offset in range(end - start):
                output[byte_count + offset] = table.text[start + offset]
            output[byte_count + end - start] = ID_TERMINATOR
        byte_count += end - start + 1
    return byte_count


@kernel
def _rehash_ids(table: StringTable, id_count: int, initial_slots: Array) -> None:
    """Fill the empty `table.slots`, in batches of `len(initial_slots)` ids whose slots are prefetched."""
    for batch_start in range(0, id_count, len(initial_slots)):
        batch_end = min(batch_start + len(initial_slots), id_count)
        for index in range(batch_start, batch_end):
            initial_slots[index - batch_start] = _compute_initial_slot(
                table, table.text, table.offsets[index], table.offsets[index + 1]
            )
            prefetch(table.slots, initial_slots[index - batch_start])
        for index in range(batch_start, batch_end):
            if not table.is_deleted[index]:
                slot = initial_slots[index - batch_start]
                while table.slots[slot]:
                    slot = (slot + 1) & (len(table.slots) - 1)
                table.slots[slot] = index + 1


@jit_inline
def _find_terminator(query: Array, start: int) -> int:
    end = start
    while query[end] != ID_TERMINATOR:
        end += 1
    return end


@jit_inline
def _compute_initial_slot(table: StringTable, text: Array, start: int, end: int) -> int:
    return siphash(table.hash_key, text, start, end) & (len(table.slots) - 1)


@jit_inline
def _find_slot(table: StringTable, initial_slot: int, query: Array, start: int, end: int) -> int:
    """Return the slot of the id `query[start:end]`, or else the empty slot in which to insert it."""
    slot = initial_slot
    while table.slots[slot] and not _is_id_equal(table, int64(table.slots[slot]) - 1, query, start, end):
        slot = (slot + 1) & (len(table.slots) - 1)
    return slot


@jit_inline
def _is_id_equal(table: StringTable, index: int, query: Array, start: int, end: int) -> bool:
    """Return True if the id at `index` equals `query[start:end]` and is not deleted."""
    stored_start = table.offsets[index]
    if table.offsets[index + 1] - stored_start != end - start:
        return False
    for offset in range(end - start):
        if table.text[stored_start + offset] != query[start + offset]:
            return False
    return not table.is_deleted[index]
