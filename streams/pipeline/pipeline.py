"""The event pipeline, which Kafka mode and embedded mode share.

1. Ingest: `Pipeline.ingest_batches` parses records and appends their events to the log in Redis.
2. Apply: every worker reads the log into its own replica.
3. Process: the owner of each shard checkpoints its changes and refreshes its lists (`streams.shards`).
"""

import asyncio
import logging
import math
from collections import abc, deque
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from recommender.events import Events
from recommender.native.arrays import Array
from store.core.store import Store
from store.errors import LogTrimmedError
from store.event_log.log import EventLog, PartitionProgress, RecordCounts
from streams.common.concurrency import StateCondition
from streams.common.metrics import Metrics
from streams.common.settings import StreamSettings
from streams.common.sink import Sink, SinkChain
from streams.common.timing import PipelineTiming
from streams.common.watchdog import Watchdog
from streams.messages.record_batch import RecordBatch
from streams.messages.schemas import Rejection
from streams.pipeline.arrival_clocks import ArrivalClocks
from streams.pipeline.maintenance import Maintenance
from streams.replica.replica import Replica, SettingsChangedError
from streams.serialization.arrival_clock import ArrivalClock
from streams.serialization.event_parser import parse_batches
from streams.serialization.order_mapper import OrderMapper
from streams.shards.factory import ProcessorFactory
from streams.shards.manager import ShardManager
from streams.shards.publisher import InFlightLists

_log = logging.getLogger(__name__)


class Pipeline:
    """Connects the event log, the replica, the shard manager and maintenance for one Redis connection."""

    def __init__(
        self,
        settings: StreamSettings,
        replica: Replica,
        sink: Sink,
        metrics: Metrics,
        in_flight_lists: InFlightLists,
        *,
        serves_queries: bool,
        advance_with_wall_clock: bool = True,
        timing: PipelineTiming | None = None,
    ) -> None:
        """Publish to `sink`. `metrics` and `in_flight_lists` may come from an earlier pipeline.

        With `serves_queries`, refreshed lists fill the ranking cache. With `advance_with_wall_clock`, stream
        time also advances between purchases.
        """
        timing = timing or PipelineTiming()
        self.replica = replica  # A reload replaces it.
        self.store: Store = replica.store
        self.log = EventLog(self.store, advance_with_wall_clock=advance_with_wall_clock)
        self.watchdog = Watchdog(timing.watchdog_check_period)
        self._metrics = metrics
        self._condition = StateCondition()
        self._sink = SinkChain(sink, metrics)  # `metrics` counts what `sink` has delivered.
        factory = ProcessorFactory(
            self.log, self._sink, metrics, in_flight_lists, settings, timing, serves_queries
        )
        self.shard_manager = ShardManager(
            replica, factory, self._condition, self.watchdog, settings.refresh_period
        )
        self.maintenance = Maintenance(
            lambda: self.replica, self.log, self.shard_manager, metrics, settings.scrub_period
        )
        self._ready_listeners: list[Callable[[Replica], None]] = []
        self._arrival_clocks = ArrivalClocks(self.log)
        self._order_mapper = OrderMapper(settings)
        self._min_ready_position = math.inf  # The replica serves no queries before this log position.

    def create_loops(self, *, use_watchdog: bool = True) -> list[Coroutine[Any, Any, None]]:
        """Return the endless coroutines that the caller must run concurrently with ingest.

        Set `use_watchdog` to False if the sink may block indefinitely, as printing to a pipe can.
        """
        loops = [self._follow_log(), self.shard_manager.run(), *self.maintenance.create_loops()]
        if use_watchdog:
            loops.append(self.watchdog.run(is_suspended=lambda: self.store.is_full))
        return loops

    async def ingest_batches(
        self, batches: abc.Mapping[str, RecordBatch], max_event_time: int | None = None
    ) -> Events:
        """Deliver the rejections of `batches`, and then append their events and offsets atomically.

        In that order, a failure can duplicate a rejection but cannot lose one. `batches` is keyed by
        partition name, and all have the same kind. Purchases and refunds after `max_event_time`, in Unix
        milliseconds, are dropped. The events reach this worker's replica, like any other, in `_follow_log`.
        Return them.
        """
        record_batches = list(batches.values())
        clocks = {
            partition: await self._arrival_clocks.get_clock(partition, batch)
            for partition, batch in batches.items()
        }
        events, parse_rejections, filtered_count = parse_batches(
            *record_batches, mapper=self._order_mapper, clocks=list(clocks.values())
        )
        record_count = sum(len(batch.values) for batch in record_batches)
        record_counts = RecordCounts(
            accepted=record_count - len(parse_rejections) - filtered_count,
            rejected=len(parse_rejections),
            filtered=filtered_count,
            sent_at=min((batch.timestamps[0] for batch in record_batches if batch.timestamps), default=0),
        )

        rejections = [
            _report_missing_offsets(batch, batch.missing_offsets)
            for batch in record_batches
            if batch.missing_offsets
        ]
        rejections += parse_rejections
        if rejections:
            with self.watchdog.monitor_activity("Sending rejections"):
                await self._sink.send_rejections(rejections)

        if max_event_time is not None:
            events = events.drop_lines_after(max_event_time)
        progress = [
            _build_progress(partition, batch, clocks[partition]) for partition, batch in batches.items()
        ]
        await self.log.append(events, *progress, record_counts=record_counts)
        for partition, clock in clocks.items():
            self._arrival_clocks.record_appended(partition, clock)
        self._metrics.event_counts[record_batches[0].kind] += record_counts.accepted
        self._metrics.filtered_count += filtered_count
        return events

    async def set_lagging(self, partition: str, is_lagging: bool) -> None:
        """Record whether `partition` has a backlog. Stream time and lists wait for a lagging partition."""
        await self.log.append(Events(), PartitionProgress(partition, is_lagging))

    async def record_inputs_registered(self) -> None:
        """Record that `set_lagging` has been called for every input partition of this worker.

        From here on, an entry without a lagging partition shows that the replica has caught up.
        """
        self._min_ready_position = await self.log.append_tick()

    async def wait_until_applied(self, position: int) -> None:
        """Wait until the replica has applied the log up to `position`."""
        if self.replica.position < position:
            await self._condition.wait_until(lambda: self.replica.position >= position)

    async def wait_until_idle(self) -> None:
        """Wait until everything ingested so far is stored, and every list is current and delivered."""
        await self.shard_manager.wait_until_idle_at(await self.log.append_tick())

    def add_ready_listener(self, listener: Callable[[Replica], None]) -> None:
        """Call `listener` with the replica whenever it has applied an entry that shows no backlog."""
        self._ready_listeners.append(listener)

    def measure_lists(self) -> tuple[int, Array]:
        """Return the bytes of memory that this worker's lists use, and the age of each in seconds."""
        processor = self.shard_manager.processor
        if processor is None:
            return 0, np.zeros(0)
        return processor.refresher.list_memory_bytes, processor.refresher.compute_list_ages()

    async def _follow_log(self) -> None:
        """Apply the log. Reload the replica after new settings, trimmed unread entries or many deletions."""
        while True:
            try:
                with suppress(SettingsChangedError):
                    await self._apply_log()
            except LogTrimmedError as error:
                _log.warning("%(why)s Loading from Redis again.", {"event": "fell_behind", "why": str(error)})
            await self._reload_replica()

    async def _apply_log(self) -> None:
        """Apply entries in log order, until the replica raises or should be reloaded."""
        replica = self.replica
        while not self.maintenance.should_reload_replica():
            raw_entries = deque(await replica.reader.read(replica.position))
            while raw_entries:
                caught_up_position = await replica.apply_entries(raw_entries)
                if caught_up_position >= self._min_ready_position:
                    for listener in self._ready_listeners:
                        listener(replica)
                self._condition.notify_all()  # This wakes the shard manager for its next round.
                await asyncio.sleep(0)

    async def _reload_replica(self) -> None:
        """Replace the replica with one loaded from Redis.

        Shard processing is suspended meanwhile. The old replica serves queries until the new one has applied
        the log up to its current head.
        """
        old_replica = self.replica
        self.shard_manager.set_replica(None)
        self.replica = await Replica.load(self.store)
        self._min_ready_position = max(self._min_ready_position, await self.log.get_head_position())
        self.shard_manager.set_replica(self.replica)
        await old_replica.reader.release(old_replica.position)

        new_settings = self.replica.versioned_settings.settings
        if changed_values := new_settings.get_changed_values(old_replica.versioned_settings.settings):
            _log.info("Adopted new settings: %(changed)s.", {"event": "settings", "changed": changed_values})


def _build_progress(partition: str, batch: RecordBatch, clock: ArrivalClock) -> PartitionProgress:
    return PartitionProgress(
        partition,
        batch.is_lagging,
        batch.expected_offset,
        batch.next_offset,
        batch.missing_offsets,
        batch.has_more,
        batch.topic_id,
        orjson.dumps(clock).decode(),
    )


def _report_missing_offsets(batch: RecordBatch, offsets: range) -> Rejection:
    """Log that the records at `offsets` of the partition of `batch` are lost, and return their rejection."""
    reason = f"Kafka no longer has offsets {offsets[0]} to {offsets[-1]}, and the store lacks their events"
    fields = {"event": "missing", "topic": batch.topic, "partition": batch.partition, "reason": reason}
    _log.error("Events of %(topic)s partition %(partition)d are lost. %(reason)s. Send them again.", fields)
    return Rejection(
        reason=reason,
        code="lost",
        topic=batch.topic,
        partition=batch.partition,
        offset=offsets[0],
        length=0,
        value=None,
    )
