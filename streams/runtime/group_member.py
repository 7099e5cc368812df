"""Run a pipeline as a member of the consumer group. Its shards follow its partition assignment."""

import asyncio
import logging
from contextlib import suppress
from typing import Any, cast

from faust.types import TP

from store.core.leases import get_shards_for_partitions
from store.event_log.log import OffsetMismatchError
from store.event_log.recovery import record_initial_partition_counts
from streams.common.errors import BrokerError
from streams.common.settings import StreamSettings
from streams.kafka.cursors import Cursor, Delivery, FetchedBatch
from streams.kafka.faust_driver import install_batch_consumer
from streams.kafka.topics import format_partition_name
from streams.pipeline.pipeline import Pipeline
from streams.runtime.agents import AgentRunner

_log = logging.getLogger(__name__)

_HEALTH_CHECK_PERIOD = 1.0  # seconds
_COMMIT_TIMEOUT = 3.0  # seconds


class GroupMember:
    """Consumes the input topics in `settings` into `pipeline`, and handles rebalances."""

    def __init__(self, pipeline: Pipeline, settings: StreamSettings) -> None:
        self._pipeline = pipeline
        self._purchases_topic = settings.get_topic_name("purchases")
        self._kinds_by_topic = settings.get_input_topics()
        self._agents = AgentRunner(
            settings.prefix, use_kafka=True, broker_session_timeout=settings.session_timeout
        )
        app = self._agents.app
        self._consumer = install_batch_consumer(app, settings)
        for topic, kind in self._kinds_by_topic.items():
            channel = app.topic(topic, value_serializer="raw", acks=False)
            self._agents.add_agent(kind, channel, self._ingest_delivery)
        app.on_partitions_revoked.connect(self._on_partitions_revoked)
        app.on_partitions_assigned.connect(self._on_partitions_assigned)
        pipeline.shard_manager.is_still_assigned = self._consumer.is_group_member
        self._initial_partition_counts: dict[str, int] = {}  # by topic
        self._active_ingest_count = 0
        self._is_leaving = False

    async def run(self, stop_event: asyncio.Event) -> None:
        """Run until `stop_event` is set and the shards are released, or until a task fails."""
        loops = self._pipeline.create_loops()
        await self._agents.run([*loops, self._monitor_consumer(), self._drain_on_stop(stop_event)])

    def get_lag(self) -> int:
        """Return the number of offsets in the assigned partitions that are not yet in the event log."""
        cursors = list(self._consumer.cursors.values())  # The consumer thread may change the dict.
        return sum(max(cursor.end_offset - cursor.stored_offset, 0) for cursor in cursors)

    async def _ingest_delivery(self, delivery: Delivery) -> None:
        batches = {
            format_partition_name(batch.topic, batch.partition): batch
            for batch in delivery.batches
            if self._has_current_cursor(batch)
        }
        if not batches:
            return
        self._active_ingest_count += 1
        try:
            await self._pipeline.ingest_batches(batches)
            for batch in batches.values():
                batch.cursor.stored_offset = cast(int, batch.next_offset)
                batch.cursor.is_confirmed = True
        except OffsetMismatchError:
            for batch in batches.values():
                await self._rewind_partition(batch)
        finally:
            self._active_ingest_count -= 1

    def _has_current_cursor(self, batch: FetchedBatch) -> bool:
        """Return False if the partition of `batch` was rewound or revoked after it was fetched."""
        return batch.cursor is self._consumer.cursors.get(TP(batch.topic, batch.partition))

    async def _rewind_partition(self, batch: FetchedBatch) -> None:
        partition = TP(batch.topic, batch.partition)
        cursor = await self._load_cursor(partition)
        if self._has_current_cursor(batch):  # A rebalance may have happened during the await.
            self._consumer.cursors[partition] = cursor

    async def _load_cursor(self, partition: TP) -> Cursor:
        partition_name = format_partition_name(*partition)
        stored_offset, topic_id = await self._pipeline.log.get_partition_offset(partition_name)
        if not topic_id and partition.partition >= self._initial_partition_counts[partition.topic]:
            # The partition was added to a topic that the store reads, so it is required from offset 0.
            _, topic_id = await self._pipeline.log.get_partition_offset(
                format_partition_name(partition.topic, 0)
            )
        return Cursor(self._kinds_by_topic[partition.topic], stored_offset, topic_id)

    async def _on_partitions_revoked(self, *_: Any, **__: Any) -> None:
        await self._pipeline.shard_manager.assign_shards([])
        with suppress(TimeoutError):
            await asyncio.wait_for(self._consumer.commit(), _COMMIT_TIMEOUT)
        self._consumer.cursors = {}

    async def _on_partitions_assigned(self, _app: Any, /, *assigned: set[TP], **__: Any) -> None:
        if not self._is_leaving:
            await self._agents.run_guarded(self._apply_assignment(sorted(*assigned)))

    async def _apply_assignment(self, partitions: list[TP]) -> None:
        # Each partition is lagging until a fetch shows otherwise, so no list is based on a partial backlog.
        for partition in partitions:
            await self._pipeline.set_lagging(format_partition_name(*partition), True)
        partition_counts = await self._consumer.count_partitions(list(self._kinds_by_topic))
        if missing_topics := [topic for topic, count in partition_counts.items() if not count]:
            raise BrokerError(f"Kafka no longer has the topic {missing_topics[0]}.")
        self._initial_partition_counts = await record_initial_partition_counts(
            self._pipeline.store, partition_counts
        )
        self._consumer.cursors = {partition: await self._load_cursor(partition) for partition in partitions}
        purchase_partitions = {index for topic, index in partitions if topic == self._purchases_topic}
        partition_count = partition_counts[self._purchases_topic]
        shards = get_shards_for_partitions(purchase_partitions, partition_count)
        await self._pipeline.shard_manager.assign_shards(shards)
        await self._pipeline.record_inputs_registered()
        fields = {
            "event": "ready",
            "held": len(purchase_partitions),
            "partitions": partition_count,
            "topic": self._purchases_topic,
        }
        _log.info("Ready, with %(held)d of the %(partitions)d partitions of %(topic)s.", fields)

    async def _monitor_consumer(self) -> None:
        """Report progress to the watchdog while fetches complete or an ingest is running."""
        with self._pipeline.watchdog.monitor_activity("Reading from Kafka") as activity:
            previous_fetch_time = None
            while True:
                await asyncio.sleep(_HEALTH_CHECK_PERIOD)
                fetch_time = await self._consumer.check_health()
                has_fetched = fetch_time is not None and fetch_time != previous_fetch_time
                if has_fetched or self._active_ingest_count:
                    activity.record_progress()
                previous_fetch_time = fetch_time

    async def _drain_on_stop(self, stop_event: asyncio.Event) -> None:
        """Finish the round in progress. Any other ingested events stay in the log for the next owner."""
        await stop_event.wait()
        self._is_leaving = True
        await self._on_partitions_revoked()
