"""Integer keys that sort in the order of their ids, so that most ties are broken without comparing text."""

from typing import NamedTuple

import numpy as np

from recommender.native.arrays import Array, ensure_capacity
from recommender.native.jit import int64, jit_inline
from recommender.structures.vocabulary import IdStrings

_KEY_BYTES = 8
_MAX_PREFIX_BYTES = 64
_SIGN_BIT = -1 << 63
_STATE = np.dtype([("id_count", "i8"), ("key_count", "i8"), ("prefix_length", "i8")])


class IdSortKeys(NamedTuple):
    """One key for each id: its first 8 bytes after the prefix that all ids share.

    Ids with equal keys can still differ, and must be compared as text.
    """

    id_strings: IdStrings
    keys: Array  # by user or item index
    prefix: Array  # the bytes of the common prefix
    state: Array  # one _STATE record; the ids from `key_count` to `id_count` have no key yet

    @classmethod
    def allocate(cls, id_strings: IdStrings) -> IdSortKeys:
        """Return an instance without keys. `with_ids` adds capacity, and `update_sort_keys` computes them."""
        return cls(
            id_strings=id_strings,
            keys=np.zeros(0, np.int64),
            prefix=np.zeros(_MAX_PREFIX_BYTES, np.uint8),
            state=np.zeros(1, _STATE),
        )

    def with_ids(self, id_strings: IdStrings, id_count: int) -> IdSortKeys:
        """Return a replacement for this instance that covers the first `id_count` ids of `id_strings`."""
        self.state["id_count"] = id_count
        return IdSortKeys(id_strings, ensure_capacity(self.keys, id_count), self.prefix, self.state)

    def delete_key(self, index: int) -> None:
        """Erase the key at `index`, if it exists. With a single key, also erase the prefix: it is that id."""
        self.keys[index : index + 1] = 0
        if self.state["key_count"][0] <= 1:
            self.prefix[:] = 0
            self.state["key_count"] = 0


@jit_inline
def update_sort_keys(sort_keys: IdSortKeys) -> None:
    """Compute the keys of the new ids, or of all ids if the new ones change the common prefix."""
    offsets, text = sort_keys.id_strings
    state = sort_keys.state[0]
    prefix = sort_keys.prefix
    first_new_index = state.key_count
    prefix_length = state.prefix_length
    if first_new_index == 0 and state.id_count:
        prefix_length = min(int64(offsets[1] - offsets[0]), len(prefix))
        for position in range(prefix_length):
            prefix[position] = text[int64(offsets[0]) + position]

    for index in range(first_new_index, state.id_count):
        start = int64(offsets[index])
        end = int64(offsets[index + 1])
        matched = 0
        while matched < min(prefix_length, end - start) and text[start + matched] == prefix[matched]:
            matched += 1
        prefix_length = matched
    for position in range(prefix_length, len(prefix)):
        prefix[position] = 0  # Otherwise the rest of the first id would remain after its erasure.

    for index in range(first_new_index if prefix_length == state.prefix_length else 0, state.id_count):
        start = int64(offsets[index]) + prefix_length
        end = int64(offsets[index + 1])
        key = 0
        for position in range(start, start + _KEY_BYTES):
            key = (key << 8) | (int64(text[position]) if position < end else 0)
        sort_keys.keys[index] = key ^ _SIGN_BIT  # Signed comparison then gives the unsigned byte order.
    state.key_count = state.id_count
    state.prefix_length = prefix_length
