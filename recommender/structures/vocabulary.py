"""Two-way mappings between string ids and dense integer indexes, with id text that kernels can compare."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recommender.native.arrays import Array, ensure_capacity
from recommender.native.jit import jit_inline
from recommender.structures.string_table import (
    ID_TERMINATOR,
    StringTable,
    decode_ids,
    insert_ids,
    look_up_ids,
)
from recommender.structures.string_table import UNKNOWN as UNKNOWN

NO_ITEMS: Array = np.zeros(0, np.int64)

_TERMINATOR_BYTE = bytes([ID_TERMINATOR])
_ESTIMATED_ID_BYTES = 40
_SHARD_MASK = 0xFF  # the bits of an id's hash that select its shard


class IdStrings(NamedTuple):
    """The ids of a vocabulary, for kernels. Id `n` is the UTF-8 `text[offsets[n]:offsets[n + 1]]`."""

    offsets: Array
    text: Array


class Vocabulary:
    """Assigns consecutive indexes to ids, in order of first insertion."""

    def __init__(self) -> None:
        self._table = StringTable.empty()
        self._count = 0  # includes deleted ids
        self.id_strings = IdStrings(self._table.offsets, self._table.text)

    def __len__(self) -> int:
        return self._count

    def __contains__(self, id_: str) -> bool:
        return bool(self.get_indexes([id_])[0] != UNKNOWN)

    @property
    def hashes(self) -> Array:
        """The CRC-32 of each id, by index. The array may be longer than the vocabulary."""
        return self._table.hashes

    def get_indexes(self, ids: Sequence[str]) -> Array:
        """Return the index of each of `ids`, or UNKNOWN for one that is absent."""
        indexes = np.empty(len(ids), np.int64)
        if len(ids):
            look_up_ids(self._table, _encode_ids(ids), indexes)
        return indexes

    def get_known_indexes(self, ids: Sequence[str]) -> Array:
        """Return the sorted, distinct indexes of those `ids` that are present."""
        known_indexes = set(self.get_indexes(ids).tolist()) - {UNKNOWN}
        return np.array(sorted(known_indexes), np.int64)

    def add(self, ids: Sequence[str]) -> Array:
        """Insert those `ids` that are absent, and return the index of each of `ids`."""
        indexes = np.empty(len(ids), np.int64)
        if len(ids):
            query = _encode_ids(ids)
            unknown_count, unknown_bytes = look_up_ids(self._table, query, indexes)
            if unknown_count:
                self._table = self._table.reserve_ids(self._count, unknown_count, unknown_bytes)
                self._count = insert_ids(self._table, self._count, query, indexes)
                self.id_strings = IdStrings(self._table.offsets, self._table.text)
        return indexes

    def get_ids(self, indexes: Array) -> list[str]:
        """Return the id for each of `indexes`, or "" for an index that is unassigned or deleted."""
        indexes = indexes.astype(np.int64)
        output = np.empty(len(indexes) * _ESTIMATED_ID_BYTES, np.uint8)
        byte_count = decode_ids(self._table, self._count, indexes, output)
        while byte_count > len(output):
            output = np.empty(byte_count, np.uint8)
            byte_count = decode_ids(self._table, self._count, indexes, output)
        return _split_ids(output[:byte_count].tobytes())


class CachedVocabulary(Vocabulary):
    """A vocabulary that also keeps each id as a `str`, for ids that are read often, such as items'."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: Array = np.empty(1, object)  # by index, with a trailing None so that `ids[UNKNOWN]` is None

    def add(self, ids: Sequence[str]) -> Array:
        """Insert and cache those `ids` that are absent, and return the index of each of `ids`."""
        previous_count = len(self)
        indexes = super().add(ids)
        if len(self) > previous_count:
            self.ids = ensure_capacity(self.ids, len(self) + 1, None)
            self.ids[previous_count : len(self)] = self.get_ids(np.arange(previous_count, len(self)))
        return indexes


class CompactVocabulary(Vocabulary):
    """A vocabulary that creates a `str` only on access, for ids that are numerous, such as users'."""

    @property
    def ids(self) -> IdView:
        """The ids, by index."""
        return IdView(self)

    def delete(self, index: int) -> None:
        """Erase the id at `index`. The index is never reused, so adding the id again assigns a new one."""
        offsets, text = self.id_strings
        self._table.is_deleted[index] = True
        text[offsets[index] : offsets[index + 1]] = 0
        self.hashes[index] &= _SHARD_MASK  # A short id could be recovered from its full hash.


class IdView:
    """A read-only view that is indexed like an array of ids. UNKNOWN gives None, and a deleted id ""."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def __contains__(self, id_: str) -> bool:
        return id_ in self._vocabulary

    def __getitem__(self, selection: int | slice | list[int] | Array) -> Any:
        if isinstance(selection, slice):
            indexes = np.arange(*selection.indices(len(self._vocabulary)))
        else:
            indexes = np.asarray(selection)
        flat_indexes = indexes.ravel()
        ids = np.fromiter(self._vocabulary.get_ids(flat_indexes), object, len(flat_indexes))
        ids[flat_indexes == UNKNOWN] = None
        return ids.reshape(indexes.shape)[()]  # `[()]` turns a 0-dimensional array into its element.


def _encode_ids(ids: Sequence[str]) -> Array:
    """Return `ids` as UTF-8 bytes, each followed by ID_TERMINATOR."""
    # One `encode` call for all ids is several times faster, but works only if no id contains the separator.
    text = ("\0".join(ids) + "\0").encode(errors="surrogatepass")
    if text.count(0) == len(ids):
        text = text.replace(b"\0", _TERMINATOR_BYTE)
    else:
        text = b"".join(id_.encode(errors="surrogatepass") + _TERMINATOR_BYTE for id_ in ids)
    return np.frombuffer(text, np.uint8)


def _split_ids(text: bytes) -> list[str]:
    """Return the ids in `text`, which has the format of `_encode_ids`."""
    if 0 in text:
        ids = [encoded_id.decode(errors="surrogatepass") for encoded_id in text.split(_TERMINATOR_BYTE)]
    else:
        ids = text.replace(_TERMINATOR_BYTE, b"\0").decode(errors="surrogatepass").split("\0")
    ids.pop()  # the empty string after the last terminator
    return ids


@jit_inline
def is_id_less(id_strings: IdStrings, left: int, right: int) -> bool:
    """Return True if the id with index `left` precedes the id with index `right` in UTF-8 byte order."""
    offsets, text = id_strings
    left_length = offsets[left + 1] - offsets[left]
    right_length = offsets[right + 1] - offsets[right]
    for position in range(min(left_length, right_length)):
        left_byte = text[offsets[left] + position]
        right_byte = text[offsets[right] + position]
        if left_byte != right_byte:
            return bool(left_byte < right_byte)
    return bool(left_length < right_length)
