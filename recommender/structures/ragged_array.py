"""Many variable-length lists in one array, with a size-class allocator.

Each list occupies a block whose capacity is one of the fixed size classes. A list that exceeds its capacity
moves to a larger block, and its old block joins the free list of its size class. When the array is full, or
free blocks take too much of it, all lists are compacted into a new array.
"""

from typing import Any, NamedTuple

import numpy as np

from recommender.native.arrays import Array, allocate_lazy_zeros, ensure_capacity
from recommender.native.intrinsics import copy_bytes, prefetch
from recommender.native.jit import gil_kernel, int64, jit_inline, jit_view, kernel

MAX_ENTRIES = 2**31 - 1
# The list `key` has `length` entries, and reserved capacity for `added_count` more.
LIST_GROWTH = np.dtype([("key", "u4"), ("length", "i4"), ("added_count", "i4")])

_SPAN = np.dtype([("start", "i4"), ("length", "i4"), ("size_class", "u1")])

_CLASSES_PER_DOUBLING = 8
_DOUBLING_COUNT = 28  # The largest capacity is 2**31.
# By size class: every capacity up to 16, then 18, 20, ... 32, then 36, 40, ... 64, and so on.
_CAPACITIES = np.array(
    list(range(_CLASSES_PER_DOUBLING + 1))
    + [
        mantissa << shift
        for shift in range(_DOUBLING_COUNT)
        for mantissa in range(_CLASSES_PER_DOUBLING + 1, 2 * _CLASSES_PER_DOUBLING + 1)
    ]
)

# Indexes into `allocator_state`.
_USED_COUNT = 0  # entries of `data` in blocks, free blocks included
_FREE_COUNT = 1  # entries in free blocks
_FREE_LIST_HEADS = 2  # From here on, by size class: the start of the most recently freed block.

_NO_FREE_BLOCK = -1
_LINK_BYTES = 4  # A free block begins with the int32 start of the next block in its free list.

# Compaction is due when free entries exceed (used entries + lists + slack) / divisor.
_FRAGMENTATION_DIVISOR = 24
_FRAGMENTATION_SLACK = 2**16

_PREFETCH_DISTANCE = 8  # loop iterations


class RaggedArray(NamedTuple):
    """Lists of entries, addressed by dense integer keys.

    Methods that grow it return the instance to use from then on. To append, call `reserve_entries` from
    Python, and then `append_entry` from a kernel.
    """

    spans: Array  # by key: the list's start in `data`, length and size class
    data: Array
    allocator_state: Array

    @classmethod
    def empty(cls, dtype: np.dtype[Any]) -> RaggedArray:
        """Return an array with no lists, for entries of `dtype`, which must be at least 4 bytes wide."""
        allocator_state = np.zeros(_FREE_LIST_HEADS + len(_CAPACITIES), np.int32)
        return cls(np.zeros(0, _SPAN), np.zeros(0, dtype), allocator_state)

    def ensure_list_count(self, count: int) -> RaggedArray:
        """Return an array with at least `count` lists. New lists are empty."""
        if count <= len(self.spans):
            return self
        return self._replace(spans=ensure_capacity(self.spans, count))

    def get_lengths(self, keys: Array | slice) -> Array:
        """Return the length of each list in `keys`."""
        return self.spans["length"][keys]

    def get_list(self, key: int) -> Array:
        """Return a view of the list `key`. Compiled code uses `get_entries`."""
        start, length, _ = self.spans[key].tolist()
        return self.data[start : start + length]

    def reserve_entries(self, keys: Array) -> tuple[RaggedArray, Array]:
        """Reserve capacity for one more entry per element of `keys`, which may repeat.

        Return the array and a LIST_GROWTH record per distinct key. Raise OverflowError above MAX_ENTRIES.
        """
        growths = np.empty(min(len(keys), len(self.spans)), LIST_GROWTH)
        entry_bytes = self.data.itemsize
        # The kernels work on bytes, so that one compiled version serves every entry dtype.
        data = self.data.view(np.uint8)
        list_count, compacted_length = _grow_lists(
            self.spans,
            data,
            self.allocator_state,
            entry_bytes,
            np.ascontiguousarray(keys, np.uint32),
            growths,
        )
        growths = growths[:list_count]
        if not compacted_length:
            return self, growths
        if compacted_length > MAX_ENTRIES:
            raise OverflowError(f"index capacity exceeded: the maximum is {MAX_ENTRIES:,} purchases")
        compacted = allocate_lazy_zeros(min(2 * compacted_length, MAX_ENTRIES), self.data.dtype)
        _compact_lists(self.spans, data, self.allocator_state, entry_bytes, growths, compacted.view(np.uint8))
        return self._replace(data=compacted), growths

    def append_entries(self, keys: Array, entries: Array) -> RaggedArray:
        """Return an array with each of `entries` appended to its list in `keys`."""
        ragged, _ = self.reserve_entries(keys)
        entry_bytes = self.data.itemsize
        _append_bytes(ragged.spans, ragged.data.view(np.uint8), entry_bytes, keys, entries.view(np.uint8))
        return ragged

    def gather(self, keys: Array) -> tuple[Array, Array]:
        """Return the concatenation of the lists in `keys`, and the length of each."""
        spans = self.spans.take(keys)
        lengths = spans["length"].astype(np.int64)
        output = np.empty(lengths.sum(), self.data.dtype)
        _concatenate_lists(spans, self.data.view(np.uint8), output.itemsize, output.view(np.uint8))
        return output, lengths


@jit_view
def get_entries(ragged: RaggedArray, key: int) -> Array:
    """Return a view of the list `key`."""
    span = ragged.spans[key]
    return ragged.data[span.start : span.start + span.length]


@jit_view
def resize_list(ragged: RaggedArray, key: int, length: int) -> Array:
    """Set the `length` of the list `key`, which must not exceed its capacity, and return its entries."""
    ragged.spans[key].length = length
    return get_entries(ragged, key)


@jit_inline
def append_entry(ragged: RaggedArray, key: int) -> int:
    """Add a reserved, uninitialized entry to the list `key`, and return its index in `ragged.data`."""
    span = ragged.spans[key]
    span.length += 1
    return int64(span.start + span.length - 1)


@kernel
def _grow_lists(
    spans: Array, data: Array, allocator_state: Array, entry_bytes: int, keys: Array, growths: Array
) -> tuple[int, int]:
    """Fill `growths` from `keys`, and move the lists that need a larger block.

    Return the count of distinct keys, and 0. If compaction is due, move nothing, and replace the 0 with the
    capacity in entries that the compacted lists need.
    """
    list_count = _count_keys(spans, keys, growths)
    required_count = 0
    for index in range(list_count):
        size_class = _compute_size_class(int64(growths[index].length + growths[index].added_count))
        required_count += _CAPACITIES[size_class] if size_class > spans[growths[index].key].size_class else 0
    used_count = int64(allocator_state[_USED_COUNT])
    free_count = int64(allocator_state[_FREE_COUNT])
    if required_count and (
        used_count + required_count > len(data) // entry_bytes
        or free_count * _FRAGMENTATION_DIVISOR > used_count + len(spans) + _FRAGMENTATION_SLACK
    ):
        return list_count, used_count - free_count + required_count
    for index in range(list_count):
        upcoming_key = growths[min(index + _PREFETCH_DISTANCE, list_count - 1)].key
        prefetch(data, spans[upcoming_key].start * entry_bytes)
        span = spans[growths[index].key]
        size_class = _compute_size_class(int64(growths[index].length + growths[index].added_count))
        if size_class > span.size_class:
            start = _allocate_block(data, allocator_state, entry_bytes, size_class)
            copy_bytes(data, start * entry_bytes, data, span.start * entry_bytes, span.length * entry_bytes)
            if span.size_class:  # Push the old block onto its free list.
                head_index = _FREE_LIST_HEADS + span.size_class
                copy_bytes(
                    data, span.start * entry_bytes, allocator_state, head_index * _LINK_BYTES, _LINK_BYTES
                )
                allocator_state[head_index] = span.start
                allocator_state[_FREE_COUNT] += _CAPACITIES[span.size_class]
            span.start = start
            span.size_class = size_class
    return list_count, 0


@jit_inline
def _count_keys(spans: Array, keys: Array, growths: Array) -> int:
    """Write a record to `growths` for each distinct key in `keys`, and return the record count."""
    list_count = 0
    # To avoid sorting `keys`, each span's length temporarily holds the negated occurrence count of its key.
    for index in range(len(keys)):
        prefetch(spans, keys[min(index + _PREFETCH_DISTANCE, len(keys) - 1)])
        span = spans[keys[index]]
        if span.length >= 0:
            growths[list_count].key = keys[index]
            growths[list_count].length = span.length
            span.length = 0
            list_count += 1
        span.length -= 1
    for index in range(list_count):
        span = spans[growths[index].key]
        growths[index].added_count = -span.length
        span.length = growths[index].length
    return list_count


@jit_inline
def _compute_size_class(length: int) -> int:
    """Return the smallest size class whose capacity is at least `length`."""
    shift = 0
    while (length - 1) >> shift >= 2 * _CLASSES_PER_DOUBLING:
        shift += 1
    return _CLASSES_PER_DOUBLING * shift + ((length - 1) >> shift) + 1


@jit_inline
def _allocate_block(data: Array, allocator_state: Array, entry_bytes: int, size_class: int) -> int:
    """Return the start of a block of `size_class`, from its free list or else the unused end of `data`."""
    head_index = _FREE_LIST_HEADS + size_class
    start = int64(allocator_state[head_index])
    if start == _NO_FREE_BLOCK:
        start = int64(allocator_state[_USED_COUNT])
        allocator_state[_USED_COUNT] += _CAPACITIES[size_class]
    else:
        copy_bytes(allocator_state, head_index * _LINK_BYTES, data, start * entry_bytes, _LINK_BYTES)
        allocator_state[_FREE_COUNT] -= _CAPACITIES[size_class]
    return start


@kernel
def _compact_lists(
    spans: Array, data: Array, allocator_state: Array, entry_bytes: int, growths: Array, compacted: Array
) -> None:
    """Copy each list into `compacted`, in the smallest block that holds it and its entries in `growths`."""
    for key in range(len(spans)):
        spans[key].size_class = _compute_size_class(int64(spans[key].length))
    for index in range(len(growths)):
        spans[growths[index].key].size_class = _compute_size_class(
            int64(growths[index].length + growths[index].added_count)
        )
    used_count = 0
    for key in range(len(spans)):
        prefetch(data, spans[min(key + 2 * _PREFETCH_DISTANCE, len(spans) - 1)].start * entry_bytes)
        span = spans[key]
        copy_bytes(
            compacted, used_count * entry_bytes, data, span.start * entry_bytes, span.length * entry_bytes
        )
        span.start = used_count
        used_count += _CAPACITIES[span.size_class]
    for size_class in range(len(_CAPACITIES)):
        allocator_state[_FREE_LIST_HEADS + size_class] = _NO_FREE_BLOCK
    allocator_state[_USED_COUNT] = used_count
    allocator_state[_FREE_COUNT] = 0


@gil_kernel
def _concatenate_lists(spans: Array, data: Array, entry_bytes: int, output: Array) -> None:
    entry_count = 0
    for index in range(len(spans)):
        span = spans[index]
        copy_bytes(
            output, entry_count * entry_bytes, data, span.start * entry_bytes, span.length * entry_bytes
        )
        entry_count += span.length


@gil_kernel
def _append_bytes(spans: Array, data: Array, entry_bytes: int, keys: Array, entries: Array) -> None:
    for index in range(len(keys)):
        span = spans[keys[index]]
        copy_bytes(data, (span.start + span.length) * entry_bytes, entries, index * entry_bytes, entry_bytes)
        span.length += 1
