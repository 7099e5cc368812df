"""The migration of users from format 1: canonical ids, and arrival times of interactions dated ahead.

An id group is a canonical user id followed by its stored case variants, and is migrated in one write.
Canonical users' rows and lists are left to the workers, which compute all of them after claiming a lease.
"""

from collections.abc import AsyncIterator, Sequence
from itertools import chain, groupby
from operator import itemgetter

import numpy as np
import orjson

from recommender.events import MIN_TIME
from recommender.user_ids import normalize_user_id
from store.core.format_1 import set_leads
from store.core.leases import WriteBatch
from store.core.scan import scan_hash
from store.core.store import Store
from store.event_log.log import LogEntry
from store.tables.encoding import decode_interactions, encode_interactions
from store.tables.interactions import compute_erasure_hash

# The fields of `Keys` whose hashes are indexed by user id, except `pending` and `neighbours`.
_USER_DATA_KEYS = ("facts", "rows", "norms", "notified", "outbox", "lists")
_FIELDS_PER_SCAN = 2000
_LOG_ENTRIES_PER_READ = 4  # An entry can have several megabytes.

IdGroup = tuple[str, ...]
# Stored values, by field name of `Keys` and then by user id, even for `erased`.
_UserValues = dict[str, dict[str, bytes]]


async def find_users_to_migrate(store: Store) -> list[IdGroup]:
    """Return the id group of each user with a case variant, or an interaction after `store.migrated_at`."""
    user_ids: set[str] = set()
    async for page in scan_hash(store, store.keys.facts):
        fields = list(page)
        lines = decode_interactions(list(page.values()))
        future_users = np.unique(lines["user"][lines["time"] > store.migrated_at])
        user_ids.update(fields[user].decode() for user in future_users)
        if b"@" in b"".join(fields):
            user_ids.update(filter(_is_noncanonical, map(bytes.decode, fields)))
    for key in (store.keys.lists, store.keys.pending):
        async for field, _ in store.redis.hscan_iter(key, match="*@*", count=_FIELDS_PER_SCAN):
            if _is_noncanonical(field.decode()):
                user_ids.add(field.decode())
    # A user whose interactions are not saved yet can already have a row, or be a stored neighbour.
    async for entry in _read_log(store):
        user_ids.update(entry.events.original_user_ids)
    return [
        (canonical_id, *sorted(filter(_is_noncanonical, variants)))
        for canonical_id, variants in groupby(sorted(user_ids, key=normalize_user_id), normalize_user_id)
    ]


async def build_user_writes(store: Store, id_groups: Sequence[IdGroup]) -> WriteBatch:
    """Read the users of `id_groups`, and return the writes that migrate them, which are empty if done."""
    old_values = await _read_users(store, list(chain.from_iterable(id_groups)))
    values = {name: dict(values_by_id) for name, values_by_id in old_values.items()}
    erasure_times = [_merge_erasure_markers(values, id_group) for id_group in id_groups]
    merged_interactions, has_erased = _merge_interactions(values, id_groups, erasure_times, store.migrated_at)
    for id_group, interactions in zip(id_groups, merged_interactions, strict=True):
        canonical_id, *noncanonical_ids = id_group
        _merge_histories(values, id_group)
        if interactions:
            values["facts"][canonical_id] = interactions
        elif any(user_id in values["facts"] for user_id in id_group):
            _remove_user(values, canonical_id, store.migrated_at)
        for user_id in noncanonical_ids:
            _remove_user(values, user_id, store.migrated_at)

    writes = _build_changes(store, old_values, values)
    if values["pending"] != old_values["pending"]:
        # Any user's neighbours may name a removed id. A new lease's owner writes all of them again anyway.
        writes.delete_key(store.keys.neighbours)
    if has_erased:
        writes.record_erasure()
    return writes


def _is_noncanonical(user_id: str) -> bool:
    return normalize_user_id(user_id) != user_id


async def _read_log(store: Store) -> AsyncIterator[LogEntry]:
    """Yield the untrimmed entries. No reader is registered, since no shard is saved during the migration."""
    position = 0
    while entries := await store.redis.xrange(store.keys.log, position + 1, count=_LOG_ENTRIES_PER_READ):
        for entry_id, fields in entries:
            position = int(entry_id.partition(b"-")[0])
            yield LogEntry.from_fields(position, fields, store.migrated_at)


def _get_hash_fields(store: Store, name: str, user_ids: Sequence[str]) -> Sequence[str | bytes]:
    """Return the field of each of `user_ids` in the hash `name`."""
    return [compute_erasure_hash(store, user_id) for user_id in user_ids] if name == "erased" else user_ids


async def _read_users(store: Store, user_ids: list[str]) -> _UserValues:
    names = (*_USER_DATA_KEYS, "pending", "erased")
    async with store.redis.pipeline(transaction=True) as transaction:
        for name in names:
            transaction.hmget(getattr(store.keys, name), _get_hash_fields(store, name, user_ids))
        replies = await transaction.execute()
    return {
        name: {user_id: value for user_id, value in zip(user_ids, reply, strict=True) if value is not None}
        for name, reply in zip(names, replies, strict=True)
    }


def _build_changes(store: Store, old_values: _UserValues, new_values: _UserValues) -> WriteBatch:
    """Return the writes that turn `old_values` into `new_values`."""
    writes = WriteBatch(store)
    for name, new in new_values.items():
        key = getattr(store.keys, name)
        changed = {user_id: value for user_id, value in new.items() if old_values[name].get(user_id) != value}
        writes.set(key, _get_hash_fields(store, name, list(changed)), changed.values())
        writes.delete(key, _get_hash_fields(store, name, list(old_values[name].keys() - new.keys())))
    return writes


def _merge_erasure_markers(values: _UserValues, id_group: IdGroup) -> int:
    """Replace the markers of `id_group` with the latest, under the canonical id. Return it, or MIN_TIME."""
    markers = values["erased"]
    erasure_time = max(int(markers.pop(user_id, MIN_TIME)) for user_id in id_group)
    if erasure_time != MIN_TIME:
        markers[id_group[0]] = b"%d" % erasure_time
    return erasure_time


def _merge_interactions(
    values: _UserValues, id_groups: Sequence[IdGroup], erasure_times: list[int], migrated_at: int
) -> tuple[list[bytes], bool]:
    """Return each group's packed distinct interactions after its erasure time, and whether any was erased.

    A worker would apply a marker as it loads, but would not save the result.
    """
    facts = values["facts"]
    lines = decode_interactions(
        [b"".join(facts.get(user_id, b"") for user_id in id_group) for id_group in id_groups]
    )
    set_leads(lines, migrated_at)
    is_erased = lines["time"] - lines["lead_ms"] <= np.array(erasure_times)[lines["user"]]
    lines = lines[~is_erased]
    lines = lines[np.lexsort([lines[name] for name in ("event_type", "item", "time", "user")])]
    lines = np.delete(lines, np.flatnonzero(lines[1:] == lines[:-1]))
    lengths = np.bincount(lines["user"], minlength=len(id_groups))
    stored_item_indexes = np.arange(lines["item"].max(initial=0) + 1)
    return encode_interactions(lines, lengths, stored_item_indexes), bool(is_erased.any())


def _merge_histories(values: _UserValues, id_group: IdGroup) -> None:
    """Store all notifications of `id_group`, oldest first, as the canonical id's history."""
    histories = values["notified"]
    entries = [entry for user_id in id_group for entry in orjson.loads(histories.get(user_id, b"[]"))]
    if entries:
        histories[id_group[0]] = orjson.dumps(sorted(entries, key=itemgetter(1)))


def _remove_user(values: _UserValues, user_id: str, migrated_at: int) -> None:
    """Delete the data of `user_id`, and make a tombstone pending whose version exceeds every list's."""
    # As in a worker, the time is a lower bound in case Redis has lost the latest list.
    version = max(migrated_at, int(values["pending"].get(user_id, 0)))
    if list_message := values["lists"].get(user_id):
        version = max(version, orjson.loads(list_message)["version"] + 1)
    values["pending"][user_id] = b"%d" % version
    for name in _USER_DATA_KEYS:
        values[name].pop(user_id, None)
