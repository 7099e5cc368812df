"""Send records to Kafka in order, in batches that fit their topic, and wait for every acknowledgement."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from aiokafka.errors import KafkaError, MessageSizeTooLargeError, RecordListTooLargeError
from aiokafka.producer.message_accumulator import BatchBuilder

from streams.common.settings import StreamSettings
from streams.kafka.partitioner import compute_partitions
from streams.kafka.producer_client import ProducerClient
from streams.messages.timestamps import get_wall_time_ms

_log = logging.getLogger(__name__)

ProducerRecord = tuple[bytes, bytes | None, list[tuple[str, bytes]]]  # key, value, headers

_MAX_BATCH_BYTES = 500_000
_MAX_FRAMING_BYTES = 100  # of a batch with one record and no headers
_NO_COMPRESSION = 0
_SIZE_LIMIT_MAX_AGE = 5.0  # seconds
_SIZE_ERRORS = (MessageSizeTooLargeError, RecordListTooLargeError)


class SendResult(NamedTuple):
    """The outcome of `Producer.send`."""

    end_offsets: dict[int, int]  # the offset after the last record sent, by partition
    oversized_indexes: list[int]  # the records that exceed the topic's size limit, and were not sent


@dataclass
class _SizeLimit:
    """What is known of one topic's `max.message.bytes`."""

    max_bytes: int  # The broker refuses a larger batch.
    batch_bytes: int  # the size up to which records are combined
    checked_at: float  # monotonic seconds


@dataclass
class _PartitionState:
    """Orders the sends to one partition."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    acknowledgement: asyncio.Future[Any] | None = None  # of the last batch; it outlives a cancelled send


class Producer:
    """Partitions and batches records for `client`. Create it with `open_producer`.

    After a failed batch, the client's sequence numbers no longer match the broker's, so it is replaced.
    """

    def __init__(self, client: ProducerClient, settings: StreamSettings) -> None:
        self._client = client
        self._settings = settings
        self._client_lock = asyncio.Lock()
        self._has_client_failed = False
        self._size_limits: dict[str, _SizeLimit] = {}  # by topic
        self._partition_states = defaultdict[tuple[str, int], _PartitionState](_PartitionState)

    async def close(self) -> None:
        """Disconnect the current client."""
        await self._client.disconnect()

    async def count_partitions(self, topic: str) -> int:
        """Return the partition count of `topic`, from the client's cached metadata."""
        async with self._client_lock:
            return len(await self._client.partitions_for(topic))

    async def find_oversized_records(self, topic: str, records: list[ProducerRecord]) -> list[int]:
        """Return the indexes of the `records`, which have no headers, that `topic` is known to refuse."""
        size_limit = await self._get_size_limit(topic)
        return [
            index
            for index, (key, value, _) in enumerate(records)
            if len(key) + len(value or b"") + _MAX_FRAMING_BYTES > size_limit.max_bytes
            and await self._is_oversized(topic, _build_batch(records, [index], 0, 0))
        ]

    async def send(
        self,
        topic: str,
        records: list[ProducerRecord],
        timestamp: int | None = None,
        partition_count: int = 0,
        partition_keys: list[bytes] | None = None,
    ) -> SendResult:
        """Produce `records` to `topic`, in order within each partition, except those that are oversized.

        They are partitioned by `partition_keys`, or else by their own keys, as by Kafka's Java client, over
        `partition_count` partitions (0 for all). `timestamp` is in Unix milliseconds, and defaults to now.
        """
        partition_count = partition_count or await self.count_partitions(topic)
        partition_keys = partition_keys or [key for key, _, _ in records]
        indexes_by_partition = defaultdict(list)
        for index, partition in enumerate(compute_partitions(partition_keys, partition_count).tolist()):
            indexes_by_partition[partition].append(index)

        timestamp = timestamp or get_wall_time_ms()
        result = SendResult({}, [])
        sends = [
            self._send_to_partition(topic, partition, records, indexes, timestamp, result)
            for partition, indexes in indexes_by_partition.items()
        ]
        # No partition may still be sending when the caller sees an error and retries.
        for error in await asyncio.gather(*sends, return_exceptions=True):
            if error:
                raise error
        result.oversized_indexes.sort()
        return result

    async def _send_to_partition(
        self,
        topic: str,
        partition: int,
        records: list[ProducerRecord],
        indexes: list[int],
        timestamp: int,
        result: SendResult,
    ) -> None:
        """Send the `records` at `indexes` in order, one batch at a time, and add the outcome to `result`."""
        async with self._partition_states[topic, partition].lock:
            size_limit = await self._get_size_limit(topic)
            while indexes:
                batch = _build_batch(records, indexes, timestamp, size_limit.batch_bytes)
                record_count = batch.record_count()
                if record_count == 1 and await self._is_oversized(topic, batch):
                    result.oversized_indexes.append(indexes[0])
                else:
                    try:
                        first_offset = await self._send_batch(batch, topic, partition)
                    except _SIZE_ERRORS:  # The broker has stored none of the batch.
                        _reduce_size_limit(size_limit, batch)
                        if record_count > 1:
                            continue
                        result.oversized_indexes.append(indexes[0])
                    else:
                        result.end_offsets[partition] = first_offset + record_count
                del indexes[:record_count]

    async def _send_batch(self, batch: BatchBuilder, topic: str, partition: int) -> int:
        """Wait for the broker to acknowledge `batch`, and return the offset of its first record."""
        state = self._partition_states[topic, partition]
        if state.acknowledgement and not state.acknowledgement.done():
            await asyncio.wait([state.acknowledgement])
        async with self._client_lock:
            try:
                if self._has_client_failed:
                    await self._replace_client()
                acknowledgement = await self._client.send_batch(batch, topic, partition=partition)
            except KafkaError as error:
                self._record_failure(self._client, topic, partition, error)
                raise
            acknowledgement.add_done_callback(partial(self._on_batch_done, self._client, topic, partition))
        state.acknowledgement = acknowledgement
        metadata = await asyncio.shield(acknowledgement)
        return int(metadata.offset)

    def _on_batch_done(
        self, client: ProducerClient, topic: str, partition: int, acknowledgement: asyncio.Future[Any]
    ) -> None:
        if not acknowledgement.cancelled() and (error := acknowledgement.exception()):
            self._record_failure(client, topic, partition, error)

    def _record_failure(
        self, client: ProducerClient, topic: str, partition: int, error: BaseException
    ) -> None:
        if client is self._client:
            self._has_client_failed = True
        if not isinstance(error, _SIZE_ERRORS):  # Those are retried, or reported in the `SendResult`.
            fields = {"event": "send_failed", "topic": topic, "partition": partition, "error": str(error)}
            _log.error("A send to %(topic)s partition %(partition)d failed: %(error)s", fields)

    async def _replace_client(self) -> None:
        """Connect a new client once the old one has no batch in flight, so that none is overtaken."""
        old_client = self._client
        await old_client.flush()
        self._client = await ProducerClient.connect(self._settings)
        self._has_client_failed = False
        await asyncio.shield(old_client.disconnect())

    async def _get_size_limit(self, topic: str) -> _SizeLimit:
        """Return the limit of `topic`, which is fetched on first use."""
        if topic not in self._size_limits:
            async with self._client_lock:
                if topic not in self._size_limits:
                    max_bytes = await self._client.fetch_size_limit(topic)
                    batch_bytes = min(max_bytes, _MAX_BATCH_BYTES)
                    self._size_limits[topic] = _SizeLimit(max_bytes, batch_bytes, time.monotonic())
        return self._size_limits[topic]

    async def _is_oversized(self, topic: str, batch: BatchBuilder) -> bool:
        """Return True if `batch` exceeds the limit of `topic`. An old limit is first fetched again."""
        size_limit = self._size_limits[topic]
        is_stale = time.monotonic() > size_limit.checked_at + _SIZE_LIMIT_MAX_AGE
        if batch.size() > size_limit.max_bytes and is_stale:
            async with self._client_lock:
                size_limit.max_bytes = await self._client.fetch_size_limit(topic)
            size_limit.checked_at = time.monotonic()
        return bool(batch.size() > size_limit.max_bytes)


def _build_batch(
    records: list[ProducerRecord], indexes: list[int], timestamp: int, max_bytes: int
) -> BatchBuilder:
    """Return a batch of the `records` at the first of `indexes`: as many as fit `max_bytes`, at least one."""
    batch = BatchBuilder(max_bytes, _NO_COMPRESSION)
    for index in indexes:
        key, value, headers = records[index]
        if batch.append(timestamp=timestamp, key=key, value=value, headers=headers) is None:
            break
    return batch


def _reduce_size_limit(size_limit: _SizeLimit, refused_batch: BatchBuilder) -> None:
    size_limit.max_bytes = min(size_limit.max_bytes, refused_batch.size() - 1)
    size_limit.batch_bytes = min(size_limit.batch_bytes, refused_batch.size() // 2)
    size_limit.checked_at = time.monotonic()


@asynccontextmanager
async def open_producer(settings: StreamSettings) -> AsyncIterator[Producer]:
    """Yield an idempotent producer. On exit, records that cannot be flushed promptly are discarded."""
    producer = Producer(await ProducerClient.connect(settings), settings)
    try:
        yield producer
    finally:
        await producer.close()
