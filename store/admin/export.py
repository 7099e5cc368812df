"""Export a whole store as chunks. The export is consistent even while workers write to the store."""

import asyncio
from collections.abc import AsyncIterator
from itertools import chain
from typing import NamedTuple

from store.core.keys import Keys
from store.core.scan import scan_hash
from store.core.store import Store
from store.errors import LogTrimmedError, StoreError
from store.event_log.reader import LOG_TRIMMED_MESSAGE, LogReader

EXPORT_READER_NAME = "an export"
# These keys describe running processes, or are derived from other keys.
_EXCLUDED_KEYS = {
    "catch_up",
    "lagging",
    "readers",
    "given_settings",
    "owners",
    "positions",
    "leases",
    "candidates",
    "item_numbers",
    "restoring",
}
EXPORTED_KEYS = [name for name in Keys._fields if name not in _EXCLUDED_KEYS]
# These keys are not hashes, or must be read in one transaction with the log's head position.
_UNSCANNED_KEYS = {"meta", "offsets", "topic_marks", "arrival_clocks", "weights", "item_ids", "log"}
_SCANNED_KEYS = [name for name in EXPORTED_KEYS if name not in _UNSCANNED_KEYS]
_ITEM_IDS_PER_CHUNK = 10_000
_RETENTION_RENEWAL_PERIOD = 5  # seconds


class ExportChunk(NamedTuple):
    """Part of one key's content, as the arguments of the Redis command that restores it."""

    key: str  # a field name of `Keys`
    # Alternating fields and values of a hash, elements of a list, a string, or a log entry's id and fields.
    values: list[bytes]


async def export_chunks(store: Store) -> AsyncIterator[ExportChunk]:
    """Yield the content of `store`.

    The hashes are scanned while they change, so the export ends with every log entry that was untrimmed at
    its start or appended during the scan. Replaying those entries makes the restored state consistent.
    A migration's writes are not in the log, so this raises `StoreError` if there is one during the scan.
    """
    migration_step = await store.redis.hget(store.keys.meta, "migration_step")
    reader = LogReader(store, EXPORT_READER_NAME)
    start_position, _ = await reader.retain_from()
    renewal_task = asyncio.create_task(_renew_retention(reader, start_position))
    try:
        for name in _SCANNED_KEYS:
            async for fields in scan_hash(store, getattr(store.keys, name)):
                yield _create_hash_chunk(name, fields)
        async for chunk in _export_item_ids(store):
            yield chunk
        async for chunk in _export_metadata_and_log(store, reader, start_position, migration_step):
            yield chunk
        await reader.retain_from(start_position)  # Raises if the store was replaced during the export.
    finally:
        renewal_task.cancel()
    await reader.release(start_position)


async def _export_item_ids(store: Store) -> AsyncIterator[ExportChunk]:
    item_count = await store.redis.llen(store.keys.item_ids)
    for start in range(0, item_count, _ITEM_IDS_PER_CHUNK):
        item_ids = await store.redis.lrange(store.keys.item_ids, start, start + _ITEM_IDS_PER_CHUNK - 1)
        yield ExportChunk("item_ids", item_ids)


async def _export_metadata_and_log(
    store: Store, reader: LogReader, start_position: int, migration_step: bytes | None
) -> AsyncIterator[ExportChunk]:
    """Yield one snapshot of the metadata, offsets and weights, then the log up to that snapshot's head."""
    async with store.redis.pipeline(transaction=True) as transaction:
        transaction.hgetall(store.keys.meta)
        transaction.hgetall(store.keys.offsets)
        transaction.hgetall(store.keys.topic_marks)
        transaction.hgetall(store.keys.arrival_clocks)
        transaction.get(store.keys.weights)
        meta, offsets, topic_ids, arrival_clocks, weights = await transaction.execute()
    if (meta.get(b"format"), meta.get(b"migration_step")) != (b"%d" % store.format_version, migration_step):
        await reader.release(start_position)  # Raises if the store was replaced or has a newer format.
        raise StoreError("The store was being migrated during the export. Run the export again.")
    meta.pop(b"run_id", None)  # Workers must run recovery on the restored store, as after lost writes.
    meta[b"trimmed"] = b"%d" % start_position
    yield _create_hash_chunk("meta", meta)
    if offsets:
        yield _create_hash_chunk("offsets", offsets)
    if topic_ids:
        yield _create_hash_chunk("topic_marks", topic_ids)
    if arrival_clocks:
        yield _create_hash_chunk("arrival_clocks", arrival_clocks)
    if weights:
        yield ExportChunk("weights", [weights])

    head_position = int(meta.get(b"head", 0))
    position = start_position
    while position < head_position:
        entries = [
            (entry_position, fields)
            for entry_position, fields in await reader.read(position)
            if entry_position <= head_position
        ]
        if not entries:
            raise LogTrimmedError(LOG_TRIMMED_MESSAGE)
        for position, fields in entries:
            yield ExportChunk("log", [b"%d-0" % position, *chain.from_iterable(fields.items())])


def _create_hash_chunk(name: str, fields: dict[bytes, bytes]) -> ExportChunk:
    return ExportChunk(name, list(chain.from_iterable(fields.items())))


async def _renew_retention(reader: LogReader, position: int) -> None:
    while True:
        await asyncio.sleep(_RETENTION_RENEWAL_PERIOD)
        await reader.retain_from(position)
