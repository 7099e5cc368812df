"""Write and read the checkpointed source data: users' interactions, erasure markers and the catalogue."""

import hashlib
from collections.abc import AsyncIterator

import orjson

from recommender.events import Events, ItemChange
from recommender.index.catalogue import ItemFields
from recommender.index.index import Index
from recommender.native.arrays import Array
from store.core.format_1 import split_attributes
from store.core.leases import WriteBatch
from store.core.scan import scan_hash
from store.core.store import Store
from store.tables.encoding import decode_interactions, encode_interactions

_ITEM_IDS_PER_READ = 20_000
_TARGET_CHUNK_BYTES = 1_300_000


def compute_erasure_hash(store: Store, user_id: str) -> bytes:
    """Return the keyed hash that replaces `user_id` in an erasure marker."""
    return hashlib.blake2b(user_id.encode(), key=store.erasure_key, digest_size=16).digest()


def write_interactions(
    store: Store, writes: WriteBatch, index: Index, users: Array, stored_item_indexes: Array
) -> None:
    """Add the interactions and erasure markers of `users`, which are indexes into `index`, to `writes`.

    `stored_item_indexes` is `StoredItemIndexes.mapping`.
    """
    lines, lengths = index.get_interactions(users)
    writes.set(
        store.keys.facts, index.users.ids[users], encode_interactions(lines, lengths, stored_item_indexes)
    )
    _write_erasure_markers(store, writes, index, users)


def write_user_deletions(store: Store, writes: WriteBatch, index: Index, users: Array) -> None:
    """Add to `writes` the erasure markers of `users`, and the deletion of all their data except lists."""
    keys = store.keys
    user_ids = index.users.ids[users].tolist()
    for key in (keys.facts, keys.rows, keys.norms, keys.neighbours, keys.notified, keys.outbox):
        writes.delete(key, user_ids)
    if _write_erasure_markers(store, writes, index, users):
        writes.record_erasure()  # A late purchase may have written the user id to the log again.


def _write_erasure_markers(store: Store, writes: WriteBatch, index: Index, users: Array) -> bool:
    """Add a marker to `writes` for each of `users` that was erased. Return True if there was any."""
    if not index.erasure_times:
        return False
    erased_users = [user for user in users.tolist() if user in index.erasure_times]
    if not erased_users:
        return False
    hashes = [compute_erasure_hash(store, user_id) for user_id in index.users.ids[erased_users]]
    writes.set(store.keys.erased, hashes, [index.erasure_times[user] for user in erased_users])
    return True


def write_items(store: Store, writes: WriteBatch, index: Index, item_ids: list[str]) -> None:
    """Add the catalogue entries of `item_ids` to `writes`."""
    writes.set(store.keys.items, item_ids, [_encode_item(index.catalogue[item_id]) for item_id in item_ids])


def _encode_item(fields: ItemFields) -> bytes:
    """Return each field as [time, value, sequence]. Format 1 has no sequence."""
    return orjson.dumps({name: (time, value, sequence) for name, (time, sequence, value) in fields.items()})


async def read_items(store: Store) -> AsyncIterator[Events]:
    """Yield the saved catalogue in chunks, as one item change for each field of each item."""
    async for page in scan_hash(store, store.keys.items):
        item_changes = [
            split_attributes(ItemChange(item_id.decode(), time, {name: value}, *sequence))
            for item_id, fields in page.items()
            for name, (time, value, *sequence) in orjson.loads(fields).items()
        ]
        yield Events(item_changes=item_changes)


async def read_interactions(store: Store) -> AsyncIterator[Events]:
    """Yield the saved interactions in large chunks. Each has all item ids so far, in stored index order."""
    item_ids: list[str] = []
    async for user_ids, packed_values in _scan_interaction_chunks(store):
        # Read after the chunk, so that they include every item that it refers to.
        item_ids = await _read_new_item_ids(store, item_ids)
        yield Events(user_ids, item_ids, decode_interactions(packed_values))


async def _scan_interaction_chunks(store: Store) -> AsyncIterator[tuple[list[str], list[bytes]]]:
    """Yield user ids and their packed interactions, about `_TARGET_CHUNK_BYTES` at a time."""
    user_ids: list[str] = []
    packed_values: list[bytes] = []
    byte_count = 0
    async for page in scan_hash(store, store.keys.facts):
        user_ids += map(bytes.decode, page)
        packed_values += page.values()
        byte_count += sum(map(len, page.values()))
        if byte_count > _TARGET_CHUNK_BYTES:
            yield user_ids, packed_values
            user_ids = []
            packed_values = []
            byte_count = 0
    if packed_values:
        yield user_ids, packed_values


async def _read_new_item_ids(store: Store, item_ids: list[str]) -> list[str]:
    """Return `item_ids` followed by the later stored ids. Earlier chunks share the list, so it is copied."""
    while True:
        start = len(item_ids)
        new_ids = await store.redis.lrange(store.keys.item_ids, start, start + _ITEM_IDS_PER_READ)
        if not new_ids:
            return item_ids
        item_ids = item_ids + list(map(bytes.decode, new_ids))
