"""Track each partition's read position, and convert its fetched records into batches."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from aiokafka import TopicPartition

from streams.messages.record_batch import RecordBatch, RecordKind

_REPORT_PERIOD = 5.0  # seconds
# The broker limits a fetch by its compressed size, so the decompressed records can be far larger.
_MAX_BATCH_BYTES = 4_000_000


@dataclass
class Cursor:
    """The state of one pass over a partition.

    A rewind replaces the cursor, and batches of the old one that are still in flight are then discarded.
    """

    kind: RecordKind
    stored_offset: int  # the next offset according to Redis
    topic_id: str  # the topic that `stored_offset` refers to; see `streams.kafka.topic_identity`
    commit_token: str = ""  # the metadata of the group's commits
    fetched_offset: int | None = None  # the next batch's expected offset, or None until the initial seek
    is_confirmed: bool = False  # Redis has accepted a batch of this pass.
    required_offset: int = 0  # If Kafka's oldest record is after this offset, records are lost.
    end_offset: int = 0  # the partition's last stable offset
    is_lagging: bool = True
    has_more: bool = False  # The last fetch was large, so more records are expected.
    reported_at: float = 0.0  # the monotonic time of the last batch


@dataclass(frozen=True, kw_only=True)
class FetchedBatch(RecordBatch):
    """A batch of Kafka records, with the cursor that read it."""

    cursor: Cursor


@dataclass(frozen=True)
class Delivery:
    """The value of one Faust event: batches of one topic, each from a different partition."""

    batches: list[FetchedBatch]


def group_into_deliveries(batches: list[FetchedBatch]) -> list[Delivery]:
    """Combine `batches` by topic, up to `_MAX_BATCH_BYTES` in total, because each event has a fixed cost.

    A batch gets its own delivery if its partition is lagging or has several batches.
    """
    single_deliveries: list[Delivery] = []
    combined_deliveries: dict[str, Delivery] = {}
    batch_counts = Counter((batch.topic, batch.partition) for batch in batches)
    remaining_bytes = _MAX_BATCH_BYTES
    for batch in batches:
        can_combine = not batch.is_lagging and batch_counts[batch.topic, batch.partition] == 1
        if can_combine:
            remaining_bytes -= _count_bytes(batch.values)
        if can_combine and remaining_bytes >= 0:
            combined_deliveries.setdefault(batch.topic, Delivery([])).batches.append(batch)
        else:
            single_deliveries.append(Delivery([batch]))
    return [*single_deliveries, *combined_deliveries.values()]


def advance_cursor(
    cursor: Cursor,
    partition: TopicPartition,
    records: list[Any],
    next_offset: int,
    end_offset: int,
    has_more: bool,
) -> Iterator[FetchedBatch]:
    """Yield `records` as batches, and advance `cursor` to `next_offset`, the consumer's position after them.

    `end_offset` is the end of `partition`, and `has_more` is True after a large fetch. Without `records`,
    one empty batch reports a change of offset or lag.
    """
    cursor.end_offset = end_offset
    is_unchanged = (
        cursor.fetched_offset == next_offset
        and cursor.is_lagging == (next_offset < end_offset)
        and not cursor.has_more
    )
    # A periodic empty batch lets the offset check in Redis detect a batch that Faust dropped.
    if is_unchanged and time.monotonic() < cursor.reported_at + _REPORT_PERIOD:
        return
    cursor.has_more = has_more and bool(records)
    values = list(map(attrgetter("value"), records))
    offsets = list(map(attrgetter("offset"), records))
    timestamps = list(map(attrgetter("timestamp"), records))
    for start, stop in _split_by_size(values, 0, len(values)):
        expected_offset = cursor.fetched_offset
        cursor.fetched_offset = next_offset if stop == len(values) else offsets[stop - 1] + 1
        cursor.is_lagging = cursor.fetched_offset < end_offset
        cursor.reported_at = time.monotonic()
        yield FetchedBatch(
            cursor.kind,
            partition.topic,
            partition.partition,
            values=values[start:stop],
            offsets=offsets[start:stop],
            timestamps=timestamps[start:stop],
            is_lagging=cursor.is_lagging,
            expected_offset=expected_offset,
            next_offset=cursor.fetched_offset,
            has_more=cursor.has_more,
            topic_id=cursor.topic_id,
            cursor=cursor,
        )


def _split_by_size(values: list[bytes | None], start: int, stop: int) -> list[tuple[int, int]]:
    """Bisect `values[start:stop]` into index ranges of at most `_MAX_BATCH_BYTES`, or of one value."""
    if stop - start < 2 or _count_bytes(values[start:stop]) <= _MAX_BATCH_BYTES:
        return [(start, stop)]
    middle = (start + stop) // 2
    return _split_by_size(values, start, middle) + _split_by_size(values, middle, stop)


def _count_bytes(values: Sequence[bytes | None]) -> int:
    return sum(map(len, filter(None, values)))
