"""The event log: one Redis stream that every worker reads, so that all agree on events and stream time.

A log position is a cumulative byte count. Every time is in Unix milliseconds.
"""

import asyncio
import logging
import math
import time
from typing import Any, NamedTuple

import msgspec
import numpy as np
import orjson

from recommender.events import (
    BASE_FIELDS,
    DETAIL_FIELDS,
    INTERACTION_LINE,
    MAX_TIME,
    SECOND,
    Erasure,
    Events,
    ItemChange,
)
from recommender.native.arrays import Array
from store.core.format_1 import upgrade_events
from store.core.store import Store

_log = logging.getLogger(__name__)

MAX_LOG_BYTES = 256 * 2**20
TICK_PERIOD = 1.0  # seconds
_LOG_FULL_RETRY_INTERVAL = 0.05  # seconds
_REDIS_FULL_RETRY_INTERVAL = 0.25  # seconds
_EXPIRY_WARNING_PERIOD = 10.0  # seconds

_BASE_LINE = np.dtype(BASE_FIELDS)
_LINE_DETAILS = np.dtype(DETAIL_FIELDS)


class _EncodedEvents(msgspec.Struct, array_like=True):
    """An entry's events, as MessagePack. Entries of format 1 end after `item_changes`."""

    user_ids: list[str]
    item_ids: list[str]
    lines: bytes  # _BASE_LINE records
    erasures: list[Erasure]
    item_changes: list[ItemChange]
    line_details: bytes = b""  # _LINE_DETAILS records, or none if all would be zero
    original_user_ids: list[str] | None = None


_EVENTS_DECODER = msgspec.msgpack.Decoder(_EncodedEvents)


class PartitionProgress(NamedTuple):
    """One partition's state after a batch. append.lua reads these fields by name.

    Input without offsets, such as a file, leaves the offsets None.
    """

    partition: str = ""
    is_lagging: bool = False  # The partition has records after `next_offset`.
    expected_offset: int | None = None  # The stored offset must equal this, or nothing is appended.
    next_offset: int | None = None
    missing: range | None = None  # offsets that Kafka deleted before they were read
    has_more: bool = False  # More records are expected. This delays lists, but not stream time.
    topic_id: str = ""  # distinguishes a topic from a recreated one of the same name
    arrival_clock: str = ""  # stored with the offset, for `get_arrival_clock`


class RecordCounts(NamedTuple):
    """The number of an entry's records with each outcome. append.lua reads these fields by name."""

    accepted: int = 0
    rejected: int = 0
    filtered: int = 0
    sent_at: int = 0  # when the first record was produced


_NO_RECORDS = RecordCounts()


class LogEntry(NamedTuple):
    """One decoded entry of the log."""

    position: int
    stream_time: int  # 0 until the first purchase
    store_time: int  # Redis's wall-clock time at the append
    sent_at: int  # when the first record was produced, or `store_time` if that is unknown or over an hour ago
    is_lagging: bool  # Some partition, on any worker, is lagging.
    is_recovering: bool  # The records that Redis may have lost in a restart are not all read again yet.
    retention_cutoff: int  # Interactions up to this time are deleted. 0 without retention.
    settings_at: int  # when the shared settings last changed
    events: Events
    weights: bytes  # newly trained weights, or empty

    @classmethod
    def from_fields(cls, position: int, fields: dict[bytes, bytes], migrated_at: int = MAX_TIME) -> LogEntry:
        """Decode the `fields` that append.lua stored at `position`. `migrated_at` is that of the `Store`."""
        return cls(
            position=position,
            stream_time=int(fields[b"clock"]),
            store_time=int(fields[b"time"]),
            sent_at=int(fields[b"sent_at"]),
            is_lagging=fields[b"behind"] == b"1",
            is_recovering=fields[b"recovering"] == b"1",
            retention_cutoff=int(fields[b"horizon"]),
            settings_at=int(fields[b"settings_at"]),
            events=_decode_events(fields[b"events"], migrated_at),
            weights=fields[b"weights"],
        )


class OffsetMismatchError(Exception):
    """A batch does not start at its partition's stored offset, so nothing was appended."""


class EventLog:
    """Appends to the log of `store`, whose untrimmed size is limited to about `max_bytes`.

    With `advance_with_wall_clock`, the stream time also advances between purchases, and to item launches.
    """

    def __init__(
        self, store: Store, *, advance_with_wall_clock: bool = True, max_bytes: int = MAX_LOG_BYTES
    ) -> None:
        self._store = store
        self._advance_with_wall_clock = advance_with_wall_clock
        self._max_bytes = max_bytes
        self.retention_cutoff = 0  # of the last entry that this instance appended
        self._expiry_warned_at = -math.inf  # in seconds of `time.monotonic`

    async def append(
        self,
        events: Events,
        *progress: PartitionProgress,
        record_counts: RecordCounts = _NO_RECORDS,
        weights: bytes = b"",
        padding: int = 0,
        epoch: int | None = None,
    ) -> int:
        """Atomically append `events` and store each partition's `progress`. Return the entry's position.

        Waits while the log is full. Raises `OffsetMismatchError` if a stored offset is not the expected one,
        and `FencedError` if `epoch` is given and its lease has ended. `padding` is a number of filler bytes.

        A lagging partition limits the stream time to the latest purchase in `events`, so its batch must be
        appended without other partitions.
        """
        encoded_events = _encode_events(events)
        header: dict[str, Any] = {
            **record_counts._asdict(),
            "partitions": list(map(_encode_progress, progress)),
            "latest_purchase_time": max(events.get_latest_purchase_time(), 0),
            **_find_launch_times(events.item_changes),
            "has_erasures": bool(events.erasures),
            "advance_with_wall_clock": self._advance_with_wall_clock,
            "padding": padding,
        }
        if epoch is not None:
            header["epoch"] = str(epoch)
        while True:
            header["max_log_bytes"] = min(self._max_bytes, self._store.log_capacity_bytes)
            outcome, position, *cutoff = await self._store.run_script(
                "append", orjson.dumps(header), encoded_events, weights
            )
            if outcome == b"appended":
                self.retention_cutoff = int(cutoff[0])
                await self._record_expired_lines(events, self.retention_cutoff)
                return int(position)
            if outcome == b"offset_mismatch":
                raise OffsetMismatchError
            retry_interval = _REDIS_FULL_RETRY_INTERVAL if self._store.is_full else _LOG_FULL_RETRY_INTERVAL
            await asyncio.sleep(retry_interval)

    async def append_tick(self, padding: int = 0) -> int:
        """Append an entry with no events and `padding` filler bytes, and return its position."""
        return await self.append(Events(), padding=padding)

    async def append_weights(self, weights: bytes, epoch: int) -> int:
        """Append `weights` and return the position. Raise `FencedError` if the lease of `epoch` has ended."""
        return await self.append(Events(), weights=weights, epoch=epoch)

    async def get_head_position(self) -> int:
        """Return the position of the latest entry, or 0 if none was ever appended."""
        return int(await self._store.redis.hget(self._store.keys.meta, "head") or 0)

    async def get_weights(self) -> bytes:
        """Return the most recently appended weights, or empty bytes."""
        return await self._store.redis.get(self._store.keys.weights) or b""

    async def get_partition_offset(self, partition: str) -> tuple[int, str]:
        """Return the next offset and the topic id stored for `partition`, or `(0, "")`."""
        keys = self._store.keys
        async with self._store.redis.pipeline(transaction=True) as transaction:
            transaction.hget(keys.offsets, partition)
            transaction.hget(keys.topic_marks, partition)
            offset, topic_id = await transaction.execute()
        return int(offset or 0), (topic_id or b"").decode()

    async def get_arrival_clock(self, partition: str) -> bytes:
        """Return the `arrival_clock` that was stored with the offset of `partition`, or empty bytes."""
        return await self._store.redis.hget(self._store.keys.arrival_clocks, partition) or b""

    async def _record_expired_lines(self, events: Events, retention_cutoff: int) -> None:
        """Count and log the lines of `events` that no replica keeps, because of `retention_cutoff`."""
        line_count = retention_cutoff and int(np.count_nonzero(events.lines["time"] <= retention_cutoff))
        if not line_count:
            return
        await self._store.run_script("update_meta", "HINCRBY", "expired", line_count)
        if time.monotonic() >= self._expiry_warned_at + _EXPIRY_WARNING_PERIOD:
            self._expiry_warned_at = time.monotonic()
            _log.warning(
                "Dropped %(count)d purchases and refunds of a batch, which are older than `retention`.",
                {"event": "expired", "count": line_count},
            )


def _find_launch_times(changes: list[ItemChange]) -> dict[str, int]:
    """Return the header fields for the last launch of `changes` up to now, and the first after now."""
    now = time.time() * SECOND
    launch_times = [change.fields["launched_at"] for change in changes if "launched_at" in change.fields]
    past_times = [launch_time for launch_time in launch_times if launch_time <= now]
    future_times = [launch_time for launch_time in launch_times if launch_time > now]
    fields = {"latest_launch_time": max(past_times, default=0)}
    if future_times:
        fields["next_launch_time"] = min(future_times)
    return fields


def _encode_progress(progress: PartitionProgress) -> dict[str, Any]:
    fields = {name: value for name, value in progress._asdict().items() if value is not None}
    # Offsets are passed as strings, because Lua's numbers are floats.
    for name in ("expected_offset", "next_offset"):
        if name in fields:
            fields[name] = str(fields[name])
    if progress.missing:
        fields["missing"] = f"{progress.partition}:{progress.missing[0]}:{progress.missing[-1]}"
    return fields


def _encode_events(events: Events) -> bytes:
    if not len(events):
        return b""
    line_bytes = _view_as_bytes(np.ascontiguousarray(events.lines))
    detail_bytes = line_bytes[:, _BASE_LINE.itemsize :]
    encoded = _EncodedEvents(
        user_ids=events.user_ids,
        item_ids=events.item_ids,
        lines=line_bytes[:, : _BASE_LINE.itemsize].tobytes(),
        erasures=events.erasures,
        item_changes=events.item_changes,
        line_details=detail_bytes.tobytes() if detail_bytes.any() else b"",
        original_user_ids=events.original_user_ids,
    )
    return msgspec.msgpack.encode(encoded)


def _decode_events(encoded: bytes, migrated_at: int) -> Events:
    if not encoded:
        return Events()
    stored = _EVENTS_DECODER.decode(encoded)
    base_lines = np.frombuffer(stored.lines, _BASE_LINE)
    lines = np.zeros(len(base_lines), INTERACTION_LINE)
    line_bytes = _view_as_bytes(lines)
    line_bytes[:, : _BASE_LINE.itemsize] = _view_as_bytes(base_lines)
    if stored.line_details:
        line_bytes[:, _BASE_LINE.itemsize :] = _view_as_bytes(
            np.frombuffer(stored.line_details, _LINE_DETAILS)
        )
    if stored.original_user_ids is None:
        events = Events(stored.user_ids, stored.item_ids, lines, stored.erasures, stored.item_changes)
        return upgrade_events(events, migrated_at)
    return Events(
        stored.user_ids,
        stored.item_ids,
        lines,
        stored.erasures,
        stored.item_changes,
        stored.original_user_ids,
    )


def _view_as_bytes(records: Array) -> Array:
    """Return a view of the contiguous `records` with one row of bytes for each."""
    return records.view(np.uint8).reshape(len(records), records.itemsize)
