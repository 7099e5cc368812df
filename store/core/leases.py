"""Shard leases and fenced writes. Users are hashed to shards, and only a shard's lease may write for them."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

from store.core.store import Store
from store.core.worker_name import get_worker_name

SHARD_COUNT = 256
ITEM_SHARD = 0  # Its owner also saves the catalogue and trains blend's weights.
MAX_FIELDS_PER_WRITE = 2000  # A larger write would block Redis for too long.
# Lua's unpack fails near 8,000 values. The limit is even, so that HSET's field-value pairs stay together.
_MAX_ARGUMENTS_PER_COMMAND = 4000

RedisValue = str | bytes | int


def compute_shard(user_id: str) -> int:
    """Return the shard of `user_id`, from 0 to `SHARD_COUNT - 1`."""
    return zlib.crc32(user_id.encode()) % SHARD_COUNT


def get_shards_for_partitions(partitions: set[int], partition_count: int) -> list[int]:
    """Return the shards of a worker that is assigned `partitions` of a topic with `partition_count`."""
    return [shard for shard in range(SHARD_COUNT) if shard % partition_count in partitions]


class WriteBatch:
    """Changes to hashes, which `Lease.write` applies atomically."""

    def __init__(self, store: Store) -> None:
        self._keys = store.keys
        self.arguments: list[RedisValue] = []  # in the format that prelude.lua reads

    def set(self, key: str, fields: Iterable[RedisValue], values: Iterable[RedisValue]) -> None:
        """Set each of `fields` in the hash `key` to the corresponding element of `values`."""
        self._add_command("HSET", key, list(chain.from_iterable(zip(fields, values, strict=True))))

    def delete(self, key: str, fields: Sequence[RedisValue]) -> None:
        """Delete `fields` from the hash `key`."""
        self._add_command("HDEL", key, fields)

    def delete_key(self, key: str) -> None:
        """Delete the whole hash `key`. Redis frees its memory in the background."""
        self.arguments += ("UNLINK", self._keys.index(key) + 1, 0)

    def record_erasure(self) -> None:
        """Record that this batch deletes an erased user's data, so the append-only file needs a rewrite."""
        self._add_command("HINCRBY", self._keys.meta, ["erasures", 1])

    def _add_command(self, command: str, key: str, arguments: Sequence[RedisValue]) -> None:
        for start in range(0, len(arguments), _MAX_ARGUMENTS_PER_COMMAND):
            chunk = arguments[start : start + _MAX_ARGUMENTS_PER_COMMAND]
            lua_key_index = self._keys.index(key) + 1
            self.arguments += (command, lua_key_index, len(chunk), *chunk)


@dataclass(frozen=True)
class Lease:
    """The right to write for `shards`. It ends when another lease claims any of them."""

    store: Store
    shards: list[int]
    epoch: int  # the fencing token, which increases with every claim
    saved_position: int  # The shards' interactions are saved at least up to this log position.
    head: int  # They are saved at most up to this one, so the owner must apply it before it writes.
    lists_trusted_from: int  # A stored list with a lower version may not be the last that was published.

    @classmethod
    async def claim(cls, store: Store, shards: list[int]) -> Lease:
        """Return a new lease on `shards`, and end every lease that covered one of them."""
        reply = await store.run_script("claim", SHARD_COUNT, get_worker_name(), *shards)
        epoch, saved_position, head, lists_trusted_from = reply
        return cls(store, shards, epoch, saved_position, head, lists_trusted_from)

    async def write(self, writes: WriteBatch, position: int | None = None) -> None:
        """Apply `writes` atomically, or raise `FencedError` if this lease has ended.

        `position`, if given, records that the shards' interactions are now saved up to that log position.
        """
        if position is not None:
            writes.set(self.store.keys.positions, [self.epoch], [position])
        if writes.arguments:
            await self.store.run_script("write", self.epoch, *writes.arguments)
