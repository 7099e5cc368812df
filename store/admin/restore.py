"""Restore an export: write its chunks to staging keys, then rename those to the live keys atomically."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import redis.exceptions

from store.admin.export import ExportChunk
from store.admin.migration import migrate_store
from store.core.client import connect_to_redis
from store.core.keys import Keys
from store.core.store import Store, generate_store_id, open_store
from store.errors import StoreError

_ABANDONED_RESTORE_TIMEOUT = 300  # seconds without a heartbeat
_NON_HASH_COMMANDS = {"item_ids": "RPUSH", "weights": "SET", "log": "XADD"}


async def restore_store(url: str, prefix: str, chunks: Iterable[ExportChunk], *, replace: bool) -> None:
    """Restore `chunks` as the store under `prefix` at `url`. Overwriting a store requires `replace`.

    If iterating over `chunks` raises, the existing store is unchanged. An export of format 1, or of an
    unfinished migration, is migrated once it is restored.
    """
    live_keys = Keys.from_prefix(prefix)
    store_id = generate_store_id()
    staging_keys = _get_staging_keys(live_keys, store_id)
    async with connect_to_redis(url) as connection:
        client = connection.client
        await _check_can_overwrite(client, live_keys, replace)
        await _record_heartbeat(client, live_keys, store_id)
        try:
            for chunk in chunks:
                await _stage_chunk(client, staging_keys, chunk)
                await _check_not_dropped(client, live_keys, store_id)
                await _record_heartbeat(client, live_keys, store_id)
            # The new store id fences running workers. Stamp 0 marks the settings as restored.
            await client.hset(staging_keys.meta, mapping={"store_id": store_id, "settings_stamp": 0})
            await _commit_restore(client, staging_keys, live_keys, store_id, replace)
        except redis.exceptions.ResponseError:
            # A corrupt export is the more useful error, and is detected only when `chunks` is exhausted.
            for _ in chunks:
                pass
            raise
        finally:
            with suppress(redis.exceptions.RedisError):
                await _drop_staging_keys(client, live_keys, store_id)
    async with open_store(url, prefix, create=False) as store:
        await migrate_store(store)


async def drop_abandoned_restores(store: Store) -> None:
    """Delete the staging keys of killed restores, which hold user data that erasures would not reach."""
    heartbeat_times = await store.redis.hgetall(store.keys.restoring)
    for store_id, heartbeat_time in heartbeat_times.items():
        now, _ = await store.redis.time()
        if now > int(heartbeat_time) + _ABANDONED_RESTORE_TIMEOUT:
            await _drop_staging_keys(store.redis, store.keys, store_id.decode())
            await store.run_script("update_meta", "HINCRBY", "erasures", 1)


def _get_staging_keys(live_keys: Keys, store_id: str) -> Keys:
    return Keys(*(f"{live_keys.restoring}:{store_id}:{name}" for name in Keys._fields))


async def _record_heartbeat(client: Any, live_keys: Keys, store_id: str) -> None:
    now, _ = await client.time()
    await client.hset(live_keys.restoring, store_id, now)


async def _drop_staging_keys(client: Any, live_keys: Keys, store_id: str) -> None:
    transaction = client.pipeline()
    transaction.unlink(*_get_staging_keys(live_keys, store_id))
    transaction.hdel(live_keys.restoring, store_id)
    await transaction.execute()


async def _check_not_dropped(client: Any, live_keys: Keys, store_id: str) -> None:
    if not await client.hexists(live_keys.restoring, store_id):
        raise StoreError("This restore stalled for too long, and was dropped. Run it again.")


async def _check_can_overwrite(client: Any, live_keys: Keys, replace: bool) -> None:
    if not replace and await client.exists(live_keys.meta):
        raise StoreError(
            f"There is already a store at {live_keys.meta}. Add --replace, or use another --prefix."
        )


async def _stage_chunk(client: Any, staging_keys: Keys, chunk: ExportChunk) -> None:
    command = _NON_HASH_COMMANDS.get(chunk.key, "HSET")
    reply = await client.execute_command(command, getattr(staging_keys, chunk.key), *chunk.values)
    if chunk.key == "item_ids":
        # The inverse mapping is not exported. RPUSH replies with the list's new length.
        item_indexes = range(reply - len(chunk.values), reply)
        indexes_by_id = dict(zip(chunk.values, item_indexes, strict=True))
        await client.hset(staging_keys.item_numbers, mapping=indexes_by_id)


async def _commit_restore(
    client: Any, staging_keys: Keys, live_keys: Keys, store_id: str, replace: bool
) -> None:
    """Replace the live keys with the staging keys, in a transaction that retries if a watched key changes."""

    async def rename_keys(transaction: Any) -> None:
        await _check_not_dropped(transaction, live_keys, store_id)
        await _check_can_overwrite(transaction, live_keys, replace)
        renames = [
            (staging_key, live_key)
            for staging_key, live_key in zip(staging_keys, live_keys, strict=True)
            if await transaction.exists(staging_key)
        ]
        transaction.multi()
        transaction.unlink(*(key for key in live_keys if key != live_keys.restoring))
        for staging_key, live_key in renames:
            transaction.rename(staging_key, live_key)

    watched_keys = [live_keys.restoring]
    if not replace:
        watched_keys.append(live_keys.meta)
    await client.transaction(rename_keys, *watched_keys)
