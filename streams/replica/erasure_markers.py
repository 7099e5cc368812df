"""A compact in-memory copy of the erasure markers."""

import struct

from store.core.scan import scan_hash
from store.core.store import Store

_MARKER = struct.Struct("<16sq")  # the result of `compute_erasure_hash`, and Unix milliseconds
_MAX_MEAN_BUCKET_LENGTH = 32  # markers


class ErasureMarkers:
    """Erasure times by the keyed hash of a user id, in about 26 bytes each, where a dict takes over 120.

    It is a hash table whose buckets are strings of packed markers. Keys are 128 random bits, so a
    substring search finds one only at its own offset.
    """

    def __init__(self) -> None:
        self._buckets = [b""]
        self._count = 0

    @classmethod
    async def load(cls, store: Store) -> ErasureMarkers:
        """Return the markers in `store`."""
        markers = cls()
        async for page in scan_hash(store, store.keys.erased):
            for user_hash, erasure_time in page.items():
                markers[user_hash] = int(erasure_time)
        return markers

    def __len__(self) -> int:
        return self._count

    def __setitem__(self, user_hash: bytes, erasure_time: int) -> None:
        self.pop(user_hash)
        self._buckets[hash(user_hash) % len(self._buckets)] += _MARKER.pack(user_hash, erasure_time)
        self._count += 1
        if self._count > _MAX_MEAN_BUCKET_LENGTH * len(self._buckets):
            self._double_buckets()

    def pop(self, user_hash: bytes, default: int | None = None) -> int | None:
        """Remove the marker of `user_hash` and return its time, or return `default` if there is none."""
        bucket_index = hash(user_hash) % len(self._buckets)
        bucket = self._buckets[bucket_index]
        offset = bucket.find(user_hash)
        if offset < 0:
            return default
        self._buckets[bucket_index] = bucket[:offset] + bucket[offset + _MARKER.size :]
        self._count -= 1
        erasure_time: int = _MARKER.unpack_from(bucket, offset)[1]
        return erasure_time

    def _double_buckets(self) -> None:
        old_buckets = self._buckets
        self._buckets = [b""] * (2 * len(old_buckets))
        while old_buckets:
            for user_hash, erasure_time in _MARKER.iter_unpack(old_buckets.pop()):
                self._buckets[hash(user_hash) % len(self._buckets)] += _MARKER.pack(user_hash, erasure_time)
