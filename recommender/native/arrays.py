"""NumPy helpers: array growth, lazy allocation and sorting by several keys."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recommender.native.memory import MIN_MAPPED_BYTES, AnonymousMapping

Array = NDArray[Any]
Record = Any  # one element of a structured array

_MAPPED_GROWTH_DIVISOR = 128  # A memory-mapped array grows by at least 1/128 of its length.


def ensure_capacity(array: Array, length: int, fill: Any = 0) -> Array:
    """Return `array` if it has at least `length` rows, or else a longer array whose new rows equal `fill`.

    The result may share memory with `array`, so the caller must use only the result from then on.
    """
    if length <= len(array):
        return array
    row_shape = array.shape[1:]
    row_bytes = array.itemsize * math.prod(row_shape)
    if array.dtype.hasobject or length * row_bytes < MIN_MAPPED_BYTES:
        capacity = max(length, len(array) * 3 // 2)
        resized = np.empty((capacity, *row_shape), array.dtype)
    else:
        # A large array grows in small increments within an oversized mapping, whose unwritten pages are free.
        capacity = max(length, len(array) + len(array) // _MAPPED_GROWTH_DIVISOR)
        byte_count = capacity * row_bytes
        mapping: Any = array.base  # The base of a slice is an ndarray, so a slice is always copied.
        if not isinstance(mapping, AnonymousMapping) or len(mapping) < byte_count:
            mapping = AnonymousMapping.allocate(2 * byte_count)
        mapping.advise_huge_pages(byte_count)
        resized = np.ndarray((capacity, *row_shape), array.dtype, mapping)
    if resized.base is None or resized.base is not array.base:
        resized[: len(array)] = array
    resized[len(array) :] = fill
    return resized


def allocate_lazy_zeros(length: int, dtype: np.dtype[Any]) -> Array:
    """Return `length` zeros. In a large array, only the pages that are written use physical memory."""
    byte_count = length * dtype.itemsize
    if byte_count < MIN_MAPPED_BYTES:
        return np.zeros(length, dtype)
    mapping = AnonymousMapping.allocate(byte_count)
    mapping.advise_huge_pages(byte_count)
    return np.ndarray(length, dtype, mapping)


def argsort_by_keys(*keys: Array) -> Array:
    """Return the indexes that sort by `keys`, most significant first. Several times faster than np.lexsort.

    All keys but the last must be in [0, 2**32). The order of rows that tie on every key is unspecified.
    """
    order = np.argsort(keys[-1])
    for key in reversed(keys[:-1]):
        # The default sort uses SIMD but is unstable. Packing the current rank below the key makes it stable.
        packed = key[order].astype(np.uint64) << np.uint64(32) | np.arange(len(order), dtype=np.uint64)
        packed.sort()
        order = order[packed.astype(np.uint32)]
    return order
