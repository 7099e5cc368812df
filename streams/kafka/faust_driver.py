"""Faust's aiokafka driver, modified to deliver whole fetches and to read from the offsets stored in Redis.

A Faust event costs far more than processing a purchase, so one event carries whole batches. This module
overrides private hooks of Faust and aiokafka, which is why both are pinned to exact versions.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast, override

import faust
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import GroupAuthorizationFailedError, KafkaError, TopicAuthorizationFailedError
from aiokafka.structs import OffsetAndMetadata
from faust.transport.drivers import aiokafka as faust_aiokafka
from faust.types import TP
from faust.types.tuples import ConsumerMessage

from streams.common.errors import BrokerError
from streams.common.settings import StreamSettings
from streams.kafka.connection import get_client_options
from streams.kafka.cursors import Cursor, FetchedBatch, advance_cursor, group_into_deliveries
from streams.kafka.throttled_consumer import ThrottledConsumer
from streams.kafka.topic_identity import create_commit_token, fetch_topic_ids, find_required_offset

# Faust logs the lifecycle of its subclasses under this module's name. That logger is limited to errors,
# so this module's own warnings use the group member's logger.
logging.getLogger(__name__).setLevel(logging.ERROR)
_log = logging.getLogger("streams.runtime.group_member")

_MAX_RECORDS_PER_FETCH = 20_000
_MIN_BACKLOG_RECORDS = 5000  # A fetch of this size is assumed to be part of a backlog.
_MAX_MISSING_PARTITION_CHECKS = 3
_FETCH_MAX_WAIT_MS = 250  # Short, because after a rewind the next fetch waits for the one in flight.

# All in seconds.
_SHORT_POLL_INTERVAL = 0.05
_MAX_HEARTBEAT_INTERVAL = 1
_REQUEST_TIMEOUT_MARGIN = 30
_STOP_TIMEOUT = 3.0

_HEARTBEATS_PER_SESSION = 6

_RECREATED_MESSAGE = (
    "%(topic)s partition %(partition)d may have been recreated, so it is read from its start."
)


class _NullOffsetMap(dict[TP, None]):
    """A mapping that discards every write, and returns None for every partition."""

    def __missing__(self, partition: TP) -> None:
        return None

    def __setitem__(self, partition: TP, offset: Any) -> None:
        pass


class _BatchConsumerThread(faust_aiokafka.AIOKafkaConsumerThread):
    """Owns the aiokafka consumer. `BatchConsumer` runs these methods on this thread's event loop."""

    _missing_partition_check_count = 0

    @override
    def _create_worker_consumer(self, transport: Any) -> AIOKafkaConsumer:
        settings = cast(BatchConsumer, self.consumer).settings
        heartbeat_interval = min(settings.session_timeout / _HEARTBEATS_PER_SESSION, _MAX_HEARTBEAT_INTERVAL)
        return ThrottledConsumer(
            **get_client_options(settings),
            group_id=settings.prefix,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            isolation_level="read_committed",  # Purchases in aborted transactions must not count.
            fetch_max_wait_ms=_FETCH_MAX_WAIT_MS,
            session_timeout_ms=round(settings.session_timeout * 1000),
            heartbeat_interval_ms=round(heartbeat_interval * 1000),
            request_timeout_ms=round((settings.session_timeout + _REQUEST_TIMEOUT_MARGIN) * 1000),
        )

    @override
    async def on_thread_stop(self) -> None:
        # If the broker is unreachable, aiokafka's stop hangs or raises CancelledError, and Faust waits 60 s.
        with suppress(asyncio.CancelledError, TimeoutError, KafkaError):
            await asyncio.wait_for(super().on_thread_stop(), _STOP_TIMEOUT)

    async def fetch_batches(self, cursors: dict[TP, Cursor], timeout: float) -> list[FetchedBatch]:
        """Fetch the assigned partitions among `cursors`, waiting up to `timeout` seconds for records."""
        consumer = self._ensure_consumer()
        assignment = self._get_assignment()
        assigned_cursors = {}
        for faust_partition, cursor in cursors.items():
            partition = TopicPartition(*faust_partition)
            if assignment and partition in assignment.tps:
                assigned_cursors[partition] = cursor
        if not assigned_cursors:  # Without partitions, getmany would fetch all of them.
            await asyncio.sleep(_SHORT_POLL_INTERVAL)
            return []
        new_cursors = {
            partition: cursor
            for partition, cursor in assigned_cursors.items()
            if cursor.fetched_offset is None
        }
        if new_cursors and not await self._try_seek(new_cursors, assignment):
            await asyncio.sleep(_SHORT_POLL_INTERVAL)
            return []

        # An empty fetch response does not wake getmany, so poll while a partition is marked as lagging.
        if any(cursor.is_lagging or cursor.has_more for cursor in assigned_cursors.values()):
            timeout = _SHORT_POLL_INTERVAL
        records_by_partition = await consumer.getmany(
            *assigned_cursors, timeout_ms=timeout * 1000, max_records=_MAX_RECORDS_PER_FETCH
        )
        if not assignment.active:
            return []

        # Without this flag, lists would be computed from the first part of a backlog.
        record_count = sum(map(len, records_by_partition.values()))
        has_more = record_count >= _MIN_BACKLOG_RECORDS or consumer.is_poll_full
        batches: list[FetchedBatch] = []
        for partition, cursor in assigned_cursors.items():
            state = assignment.state_value(partition)
            records = records_by_partition.get(partition, [])
            end_offset = state.lso  # the last stable offset, or None before the first fetch response
            if not records and (not state.has_valid_position or end_offset is None):
                continue
            next_offset = state.position if state.has_valid_position else records[-1].offset + 1
            new_batches = list(advance_cursor(cursor, partition, records, next_offset, end_offset, has_more))
            if new_batches:
                new_batches[0] = await self._add_missing_offsets(partition, cursor, new_batches[0])
                batches += new_batches
        return batches

    async def commit_or_rewind(self, cursors: dict[TP, Cursor]) -> None:
        """Commit the stored offsets of the confirmed `cursors`, and replace any whose topic may differ."""
        # The items are copied, because the main thread may change `cursors`.
        confirmed_cursors = {
            TopicPartition(*partition): cursor
            for partition, cursor in list(cursors.items())
            if cursor.is_confirmed
        }
        commits = await self._fetch_commits(list(confirmed_cursors))
        topic_ids = await self._fetch_topic_ids(confirmed_cursors)
        offsets = {}
        for partition, cursor in confirmed_cursors.items():
            has_token = partition in commits and commits[partition].metadata == cursor.commit_token
            if has_token and topic_ids.get(partition.topic, cursor.commit_token) == cursor.topic_id:
                offsets[partition] = OffsetAndMetadata(cursor.stored_offset, cursor.commit_token)
            else:
                cursors[TP(*partition)] = Cursor(cursor.kind, cursor.stored_offset, cursor.topic_id)
        await self._commit_offsets(offsets)

    async def check_health(self) -> float | None:
        """See `BatchConsumer.check_health`."""
        consumer = self._ensure_consumer()
        assignment = self._get_assignment()
        consumer._coordinator.check_errors()  # A failed coordinator is blocked until its error is collected.
        # This resets the poll timer, so that waiting for Redis does not make the consumer leave the group.
        with consumer._subscription.fetch_context():
            pass
        if assignment is None or consumer._subscription.reassignment_in_progress:
            return None

        missing_partitions = [
            partition
            for partition in assignment.tps
            if partition.partition not in (consumer.partitions_for_topic(partition.topic) or ())
        ]
        if missing_partitions:
            self._missing_partition_check_count += 1
        else:
            self._missing_partition_check_count = 0
        if self._missing_partition_check_count > _MAX_MISSING_PARTITION_CHECKS:
            topic, partition_index = missing_partitions[0]
            raise BrokerError(f"Kafka no longer has partition {partition_index} of {topic}.")

        fetch_times = (assignment.state_value(partition).timestamp or 0 for partition in assignment.tps)
        return float(min(fetch_times, default=time.time()))

    async def send_heartbeat(self) -> bool:
        """Return True if the group coordinator accepts a heartbeat."""
        return bool(await self._ensure_consumer()._coordinator._do_heartbeat())

    async def count_partitions(self, topics: list[str]) -> dict[str, int]:
        """Refresh the metadata, and return the partition count of each of `topics`, or 0 if it is missing."""
        consumer = self._ensure_consumer()
        await consumer._client.force_metadata_update()
        return {topic: len(consumer.partitions_for_topic(topic) or ()) for topic in topics}

    def _get_assignment(self) -> Any:
        """Return aiokafka's current `Assignment`, or None."""
        subscription = self._ensure_consumer()._subscription.subscription
        return subscription and subscription.assignment

    async def _try_seek(self, cursors: dict[TopicPartition, Cursor], assignment: Any) -> bool:
        """Call `_seek_cursors`, and return False after a failure that a later attempt may not have."""
        try:
            await self._seek_cursors(cursors, assignment)
        except GroupAuthorizationFailedError, TopicAuthorizationFailedError:
            raise
        except KafkaError:
            return False
        return bool(assignment.active)

    async def _seek_cursors(self, cursors: dict[TopicPartition, Cursor], assignment: Any) -> None:
        """Seek each of `cursors` to its stored offset, or to the log start if its topic may be another."""
        consumer = self._ensure_consumer()
        # 1. Identify each partition's topic.
        commits = await self._fetch_commits(list(cursors))
        topic_ids = await self._fetch_topic_ids(cursors)
        new_commits = {
            partition: OffsetAndMetadata(0, create_commit_token())
            for partition in cursors
            if partition not in commits or not commits[partition].metadata
        }
        await self._commit_offsets(new_commits)
        tokens = {partition: commit.metadata for partition, commit in (commits | new_commits).items()}

        # 2. Find the retained offsets of the partitions that cannot be resumed.
        restarted_partitions = [
            partition
            for partition, cursor in cursors.items()
            if cursor.topic_id not in (topic_ids.get(partition.topic), tokens[partition])
        ]
        start_offsets: dict[TopicPartition, int] = {}
        end_offsets: dict[TopicPartition, int] = {}
        if restarted_partitions:
            start_offsets, end_offsets = await asyncio.gather(
                consumer.beginning_offsets(restarted_partitions), consumer.end_offsets(restarted_partitions)
            )
        if not assignment.active:
            return

        # 3. Seek.
        for partition, cursor in cursors.items():
            topic_id = topic_ids.get(partition.topic, tokens[partition])
            cursor.required_offset = cursor.stored_offset
            if partition in start_offsets:
                cursor.required_offset = find_required_offset(
                    cursor,
                    topic_id,
                    retained_offsets=range(start_offsets[partition], end_offsets[partition]),
                    has_commit=partition in commits and commits[partition].offset > 0,
                )
                if cursor.stored_offset:
                    _log.warning(_RECREATED_MESSAGE, {"event": "recreated", **partition._asdict()})
            consumer.seek(partition, start_offsets.get(partition, cursor.stored_offset))
            cursor.fetched_offset = cursor.stored_offset
            cursor.topic_id = topic_id
            cursor.commit_token = tokens[partition]

    async def _commit_offsets(self, offsets: dict[TopicPartition, OffsetAndMetadata]) -> None:
        """Commit `offsets` in one attempt.

        aiokafka's `commit` retries until a deleted topic is recreated, and would give it the old token.
        """
        await self._ensure_consumer()._coordinator._do_commit_offsets(self._get_assignment(), offsets)

    async def _fetch_topic_ids(self, partitions: Iterable[TopicPartition]) -> dict[str, str]:
        """Ask the group coordinator, because on its connection no fetch request is waiting for records."""
        topics = {partition.topic for partition in partitions}
        return await fetch_topic_ids(self._ensure_consumer()._coordinator._send_req, topics)

    async def _fetch_commits(self, partitions: list[TopicPartition]) -> dict[TopicPartition, Any]:
        """Return the group's `OffsetAndMetadata` for each of `partitions` that has a commit."""
        commits = await self._ensure_consumer()._coordinator.fetch_committed_offsets(partitions)
        return {partition: commit for partition, commit in commits.items() if commit.offset >= 0}

    async def _add_missing_offsets(
        self, partition: TopicPartition, cursor: Cursor, batch: FetchedBatch
    ) -> FetchedBatch:
        """Return `batch`, with `missing_offsets` set if Kafka deleted unread records before it."""
        required_offset = cursor.required_offset
        cursor.required_offset = cast(int, cursor.fetched_offset)
        first_offset = batch.offsets[0] if batch.offsets else (batch.next_offset or 0)
        if first_offset <= required_offset:
            return batch
        # Transactions and compaction also skip offsets, so only those before the log start offset are lost.
        log_start_offsets = await self._ensure_consumer().beginning_offsets([partition])
        missing_offsets = range(required_offset, min(log_start_offsets[partition], first_offset))
        return replace(batch, missing_offsets=missing_offsets or None)


class BatchConsumer(faust_aiokafka.Consumer):
    """A Faust consumer that reads the partitions in `cursors`, and emits one `Delivery` in each event."""

    _thread: _BatchConsumerThread
    settings: StreamSettings  # Faust calls the constructor, so `install_batch_consumer` assigns this.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cursors: dict[TP, Cursor] = {}
        # Faust drops messages at offsets that it has already read, which would break a rewind.
        self._read_offset = _NullOffsetMap()  # type: ignore[assignment]

    async def count_partitions(self, topics: list[str]) -> dict[str, int]:
        """Return the partition count of each of `topics`. Faust has them only on the group leader."""
        return dict(await self._thread.call_thread(self._thread.count_partitions, topics))

    async def check_health(self) -> float | None:
        """Raise the consumer group's pending error, or `BrokerError` if an assigned partition was deleted.

        Returns a timestamp that increases while every assigned partition gets fetch responses, or None
        during startup or a rebalance.
        """
        if self._thread._consumer is None or self._thread._consumer._coordinator is None:
            return None
        return cast(float | None, await self._thread.call_thread(self._thread.check_health))

    async def is_group_member(self) -> bool:
        """Return True if the group coordinator accepts a heartbeat from this consumer now."""
        return bool(await self._thread.call_thread(self._thread.send_heartbeat))

    @override
    async def commit(self, topics: Any = None, start_new_transaction: bool = True) -> bool:
        """Copy Redis's offsets to Kafka for lag monitors, and rewind the cursors of recreated topics."""
        if any(cursor.is_confirmed for cursor in self.cursors.values()) and not self.should_stop:
            with suppress(KafkaError):
                await self._thread.call_thread(self._thread.commit_or_rewind, self.cursors)
                return True
        return False

    @override
    async def perform_seek(self) -> None:
        """Do nothing: read positions come from `cursors`, never from Kafka's committed offsets."""

    @override
    def on_buffer_full(self, tp: TP) -> None:
        """Do nothing: waiting for the agent provides backpressure, and pausing `tp` would cost a second."""

    @override
    def verify_event_path(self, now: float, tp: TP) -> None:
        """Do nothing: Faust's liveness check relies on its acknowledgements, which batches do not use."""

    @override
    def _new_consumer_thread(self) -> _BatchConsumerThread:
        return _BatchConsumerThread(self, loop=self.loop, beacon=self.beacon)

    @override
    async def _getmany(self, active_partitions: set[TP] | None, timeout: float) -> Any:
        active_cursors = {
            partition: cursor
            for partition, cursor in self.cursors.items()
            if partition in (active_partitions or ())
        }
        batches = await self._thread.call_thread(self._thread.fetch_batches, active_cursors, timeout)
        deliveries_by_partition = defaultdict(list)
        for delivery in group_into_deliveries(batches):
            first_batch = delivery.batches[0]
            deliveries_by_partition[TP(first_batch.topic, first_batch.partition)].append(delivery)
        return deliveries_by_partition

    @override
    def _to_message(self, tp: TP, record: Any) -> ConsumerMessage:
        """Wrap `record`, a `Delivery` from `_getmany`, as the value of a Faust message."""
        return ConsumerMessage(
            topic=tp.topic,
            partition=tp.partition,
            offset=record.batches[0].next_offset,
            timestamp=0.0,
            timestamp_type=0,
            headers=None,
            key=None,
            value=record,
            checksum=None,
            serialized_key_size=0,
            serialized_value_size=0,
            tp=tp,
            generation_id=self.app.consumer_generation_id,
        )


def install_batch_consumer(app: faust.App, settings: StreamSettings) -> BatchConsumer:
    """Make `app` use a `BatchConsumer` with `settings`, and return it. Call this before `app` starts."""
    app.transport.Consumer = BatchConsumer  # type: ignore[misc]
    consumer = cast(BatchConsumer, app.consumer)
    consumer.settings = settings
    return consumer
