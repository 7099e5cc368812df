"""Migrate a store from format 1 to format 2. Any number of processes may run, interrupt and resume it.

Most values of format 1 are valid in format 2. Only email addresses and times in the future need writes.
Each write is atomic and idempotent, and is conditional on the counter `migration_step` in `meta`, which
exists until the migration is finished. Until then, the store refuses workers' writes.
"""

import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import batched

import orjson

from store.admin.user_migration import build_user_writes, find_users_to_migrate
from store.core.format_1 import clamp_change_time
from store.core.keys import FORMAT_VERSION
from store.core.leases import WriteBatch
from store.core.scan import scan_hash
from store.core.store import Store

_log = logging.getLogger(__name__)

_IDS_PER_WRITE = 200


async def migrate_store(store: Store) -> None:
    """Migrate `store` to FORMAT_VERSION, unless that is done. Workers of release 0.1.0 then exit."""
    # 1. Fence the workers of format 1, and fix the migration's time.
    migrated_at, is_unfinished = await store.run_script("start_migration")
    store.format_version = FORMAT_VERSION
    if migrated_at is not None:
        store.migrated_at = int(migrated_at)
    if not is_unfinished:
        return
    started_at = time.monotonic()
    _log.info("Migrating the store to format %(format)d.", {"event": "migrating", "format": FORMAT_VERSION})

    # 2. Merge case variants of each user id, and record the arrival of interactions that are dated ahead.
    for id_groups in batched(await find_users_to_migrate(store), _IDS_PER_WRITE, strict=False):
        await _write_step(store, partial(build_user_writes, store, id_groups))

    # 3. Clamp the item fields that are dated ahead.
    async for page in scan_hash(store, store.keys.items):
        item_ids = [item_id for item_id, entry in page.items() if _clamp_item(entry, store.migrated_at)]
        for chunk in batched(item_ids, _IDS_PER_WRITE, strict=False):
            await _write_step(store, partial(_build_item_writes, store, chunk))

    # 4. Allow workers to write.
    await _write_step(store, partial(_build_final_writes, store))
    fields = {"event": "migrated", "seconds": round(time.monotonic() - started_at, 1)}
    _log.info("Migrated the store in %(seconds)g s.", fields)


async def _write_step(store: Store, build_writes: Callable[[], Awaitable[WriteBatch]]) -> None:
    """Apply the result of `build_writes`. Call it again if another process has written since its reads."""
    while (step := await store.redis.hget(store.keys.meta, "migration_step")) is not None:
        writes = await build_writes()
        if not writes.arguments or await store.run_script("write_migration", step, *writes.arguments):
            return


def _clamp_item(entry: bytes, migrated_at: int) -> bytes | None:
    """Return the catalogue `entry` with no field dated after `migrated_at`, or None if it has none."""
    fields = orjson.loads(entry)
    future_names = [name for name, (change_time, *_) in fields.items() if change_time > migrated_at]
    for name in future_names:
        change_time, value, *_ = fields[name]
        clamped_time, sequence = clamp_change_time(change_time, migrated_at)
        fields[name] = (clamped_time, value, sequence)
    return orjson.dumps(fields) if future_names else None


async def _build_item_writes(store: Store, item_ids: tuple[bytes, ...]) -> WriteBatch:
    writes = WriteBatch(store)
    for item_id, entry in zip(item_ids, await store.redis.hmget(store.keys.items, item_ids), strict=True):
        if entry and (clamped_entry := _clamp_item(entry, store.migrated_at)):
            writes.set(store.keys.items, [item_id], [clamped_entry])
    return writes


async def _build_final_writes(store: Store) -> WriteBatch:
    writes = WriteBatch(store)
    writes.delete(store.keys.meta, ["migration_step"])
    return writes
