"""Read a store's counters, sizes, offsets and workers, for `freshrec status`."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import orjson

from store.admin.export import EXPORT_READER_NAME
from store.core.health import RedisHealth
from store.core.leases import SHARD_COUNT
from store.core.store import Store
from store.event_log.reader import read_reader_positions
from store.tables.output_backlog import BACKLOG_FIELD
from store.tables.settings import read_given_settings

# Name in `StoreStatus.sizes` -> the field of `Keys` whose hash length it reports.
_SIZE_KEYS = {
    "users": "facts",
    "items": "item_numbers",
    "erased": "erased",
    "lists": "lists",
    "pending": "pending",
}
_WHOLE_ORDER_ITEM_ID = ""  # the marker of a whole-order refund, which is not an item


@dataclass(frozen=True)
class WorkerStatus:
    """One running worker. The field names are part of the `--json` output."""

    name: str
    shards: int  # the number of shards that it owns
    log_bytes_behind: int
    given_settings: dict[str, Any]  # the shared settings from its flags, variables and file


@dataclass(frozen=True)
class MissingOffsets:
    """An inclusive range that Kafka deleted unread. The field names are part of the `--json` output."""

    partition: str
    first_offset: int
    last_offset: int


@dataclass(frozen=True)
class StoreStatus:
    """A snapshot of a store."""

    stream_time: int  # Unix milliseconds, or 0 until the first purchase
    settings: dict[str, Any]
    records: dict[str, int]  # record counts by outcome
    withheld_notifications: dict[str, int]  # by the cap that withheld them
    sizes: dict[str, int]  # the counts of `_SIZE_KEYS`, "log_bytes" and "redis_bytes"
    sold_item_count: int | None  # None until a worker has counted them
    offsets: dict[str, int]  # by partition name
    workers: list[WorkerStatus]
    missing: list[MissingOffsets]
    is_recovering: bool
    is_exporting: bool
    has_output_backlog: bool  # `run` has messages for an output that is not being read.
    health: RedisHealth

    @property
    def unowned_shard_count(self) -> int:
        """The number of shards that no running worker owns."""
        return SHARD_COUNT - sum(worker.shards for worker in self.workers)


async def write_sold_item_count(store: Store, sold_item_count: int) -> None:
    """Store `sold_item_count` for `read_status`, which could otherwise only count by reading every user."""
    await store.run_script("update_meta", "HSET", "sold_items", sold_item_count)


async def read_status(store: Store) -> StoreStatus:
    """Return the current status of `store`."""
    keys = store.keys
    reader_positions = await read_reader_positions(store)
    health = await RedisHealth.from_store(store)
    given_values = {name: given.values for name, given in (await read_given_settings(store)).items()}
    has_order_marker = await store.redis.hexists(keys.item_numbers, _WHOLE_ORDER_ITEM_ID)
    async with store.redis.pipeline(transaction=True) as transaction:
        for key in (keys.meta, keys.offsets, keys.owners, keys.leases, keys.missing, keys.catch_up):
            transaction.hgetall(key)
        for name in _SIZE_KEYS.values():
            transaction.hlen(getattr(keys, name))
        meta, offsets, owners, leases, missing, recovery_offsets, *hash_lengths = await transaction.execute()

    def get_meta_number(field: str) -> int:
        return int(meta.get(field.encode(), 0))

    head_position = get_meta_number("head")
    sizes = dict(zip(_SIZE_KEYS, hash_lengths, strict=True))
    sizes["items"] -= has_order_marker
    sizes["log_bytes"] = head_position - get_meta_number("trimmed")
    sizes["redis_bytes"] = health.used_memory

    is_exporting = reader_positions.pop(EXPORT_READER_NAME, None) is not None
    shard_counts = Counter(leases.get(epoch, b"").decode() for epoch in owners.values())
    workers = [
        WorkerStatus(name, shard_counts[name], head_position - position, given_values.get(name, {}))
        for name, position in sorted(reader_positions.items())
    ]
    missing_ranges = sorted(field.decode().rsplit(":", 2) for field in missing)
    records = {outcome: get_meta_number(outcome) for outcome in ("accepted", "filtered", "rejected")}
    if expired_count := get_meta_number("expired"):
        records["expired"] = expired_count
    return StoreStatus(
        stream_time=get_meta_number("clock"),
        settings=orjson.loads(meta.get(b"settings", b"{}")),
        withheld_notifications={
            cap: get_meta_number(f"withheld_by_{cap}") for cap in ("item_cap", "total_cap")
        },
        records=records,
        sizes=sizes,
        sold_item_count=get_meta_number("sold_items") if b"sold_items" in meta else None,
        offsets={partition.decode(): int(offset) for partition, offset in offsets.items()},
        workers=workers,
        missing=[
            MissingOffsets(partition, int(first_offset), int(last_offset))
            for partition, first_offset, last_offset in missing_ranges
        ],
        is_recovering=bool(recovery_offsets),
        is_exporting=is_exporting,
        has_output_backlog=BACKLOG_FIELD.encode() in meta,
        health=health,
    )
