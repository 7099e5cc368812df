"""Each user's latest list, and the pending lists: those that are stored but not confirmed as delivered."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from store.core.leases import Lease, RedisValue, WriteBatch, compute_shard
from store.core.scan import scan_hash
from store.core.store import Store


class OutgoingList(NamedTuple):
    """One version of a user's list, encoded for publishing."""

    user_id: str
    version: int
    message: bytes | None  # JSON, or None for a tombstone


def write_pending(store: Store, writes: WriteBatch, lists: list[OutgoingList]) -> None:
    """Add commands to `writes` that store `lists` and mark them pending. A tombstone deletes the list."""
    messages = {outgoing.user_id: outgoing.message for outgoing in lists if outgoing.message is not None}
    deleted_user_ids = [outgoing.user_id for outgoing in lists if outgoing.message is None]
    user_ids = [outgoing.user_id for outgoing in lists]
    versions = [outgoing.version for outgoing in lists]
    writes.set(store.keys.lists, messages.keys(), messages.values())
    writes.delete(store.keys.lists, deleted_user_ids)
    writes.set(store.keys.pending, user_ids, versions)


async def clear_pending(lease: Lease, lists: list[OutgoingList]) -> None:
    """Record under `lease` that `lists` have been delivered."""
    writes = WriteBatch(lease.store)
    writes.delete(lease.store.keys.pending, [outgoing.user_id for outgoing in lists])
    await lease.write(writes)


async def request_resend(store: Store, lists: list[OutgoingList]) -> None:
    """Mark the users of `lists` as pending and end all leases, so that their owners publish them again."""
    arguments: list[RedisValue] = []
    for outgoing in lists:
        # If the user has since been erased, the tombstone gets this version, which must exceed the list's.
        arguments += (outgoing.user_id, outgoing.version + 1)
    await store.run_script("resend", *arguments)


async def record_partition_count(store: Store, partition_count: int) -> list[int]:
    """Record the output topic's `partition_count`. Return every count that it has had, including this one."""
    return list(map(int, await store.run_script("record_partition_count", partition_count)))


async def read_lists(store: Store, user_ids: list[str]) -> list[bytes | None]:
    """Return the stored list message of each of `user_ids`, or None for a user who has none."""
    return await store.redis.hmget(store.keys.lists, user_ids) if user_ids else []


async def read_pending(lease: Lease) -> AsyncIterator[list[OutgoingList]]:
    """Yield the pending lists of the shards of `lease`, in chunks that may be empty."""
    shards = set(lease.shards)
    async for page in scan_hash(lease.store, lease.store.keys.pending):
        versions = {}
        for field, version in page.items():
            user_id = field.decode()
            if compute_shard(user_id) in shards:
                versions[user_id] = int(version)
        messages = await read_lists(lease.store, list(versions))
        yield list(map(OutgoingList, versions.keys(), versions.values(), messages, strict=True))
