"""Run the pipeline without Kafka: the same agents read in-memory Faust channels, over a private Redis."""

import asyncio
from collections.abc import AsyncIterable
from typing import Any, get_args

from store.admin.migration import migrate_store
from store.core.leases import SHARD_COUNT
from store.core.store import open_store
from streams.common.concurrency import cancel_tasks, wait_until_set
from streams.common.settings import StreamSettings
from streams.common.sink import Sink, SinkChain
from streams.messages.record_batch import RecordBatch, RecordKind
from streams.pipeline.pipeline import Pipeline
from streams.queries.local_subscriptions import LocalSubscriptions
from streams.queries.service import Service
from streams.replica.replica import Replica
from streams.runtime.agents import AgentRunner
from streams.runtime.backlog_sink import BacklogSink
from streams.runtime.event_time_histogram import EventTimeHistogram
from streams.runtime.settings_merger import SettingsMerger
from streams.shards.publisher import InFlightLists

_SOURCE_PARTITION = "embedded"  # the partition name under which the source's lag is tracked
_UNTRACKED_PARTITION = ""

# All in seconds.
_SUBMIT_TIMEOUT = 10.0
_WRITE_TIMEOUT = 1.0  # How long a live pipeline waits for its sink before it starts a backlog.
_BACKLOG_TIMEOUT = 5.0  # How long a stop waits for the backlog.


class EmbeddedWorker:
    """A single worker that owns every shard and publishes to `sink`. It is also its service's `Ingress`."""

    def __init__(
        self,
        given_values: dict[str, Any],
        settings: StreamSettings,
        sink: Sink,
        subscriptions: LocalSubscriptions,
        service: Service,
    ) -> None:
        """`given_values` go to `SettingsMerger`. `subscriptions` get messages even if `sink` blocks."""
        self._settings_merger = SettingsMerger(given_values, is_only_worker=True)
        self._pinned_time: int | None = given_values.get("at")
        self._subscriptions = subscriptions
        self._settings = settings
        self._service = service
        self._sink = sink
        self._imported_times = EventTimeHistogram()

    async def run(
        self,
        url: str,
        source: AsyncIterable[RecordBatch],
        *,
        is_live: bool,
        stop_event: asyncio.Event | None = None,
    ) -> None:
        """Ingest `source` into the Redis at `url`, and return once every list is up to date.

        Ingest stops when `source` ends or, if `stop_event` is given, when that is set. The stream time
        advances with the wall clock only with `is_live` or a `stop_event`. Otherwise the input is finite, and
        a blocked sink pauses the pipeline.
        """
        is_unbounded = is_live or stop_event is not None
        async with open_store(url, self._settings.prefix) as store:
            await migrate_store(store)
            await self._settings_merger.apply_settings(store)
            self._backlog_sink = BacklogSink(store, self._sink, _WRITE_TIMEOUT if is_unbounded else None)
            await self._backlog_sink.load_backlog()
            self._pipeline = Pipeline(
                self._settings,
                await Replica.load(store),
                SinkChain(self._backlog_sink, self._subscriptions),
                self._service.metrics,
                InFlightLists(),
                serves_queries=self._service.serves_queries,
                advance_with_wall_clock=is_unbounded,
            )
            self._agents = AgentRunner(self._settings.prefix, use_kafka=False)
            self._batch_ingested = asyncio.Semaphore(0)
            self._channels: dict[RecordKind, Any] = {
                kind: self._agents.app.channel() for kind in get_args(RecordKind)
            }
            for kind, channel in self._channels.items():
                self._agents.add_agent(kind, channel, self._ingest_batch)
            loops = self._pipeline.create_loops(use_watchdog=False) + self._backlog_sink.create_loops()
            with self._service.attach_pipeline(self._pipeline, ingress=self):
                await self._agents.run([*loops, self._process_source(source, is_live, stop_event)])
            await self._backlog_sink.save_backlog()
            await self._settings_merger.unregister_worker(store)
            # The pipeline may have reloaded its replica.
            final_replica = self._pipeline.replica
            await final_replica.reader.release(final_replica.position)

    async def submit_batch(self, batch: RecordBatch) -> bool:
        """Append `batch` to the event log and return True, or raise `TimeoutError`."""
        async with asyncio.timeout(_SUBMIT_TIMEOUT):
            await self._pipeline.ingest_batches({_UNTRACKED_PARTITION: batch})
        return True

    def count_expired_lines(self) -> tuple[int, int]:
        """Return how many purchases and refunds of the source `retention` has deleted, and its cutoff."""
        retention_cutoff = self._pipeline.log.retention_cutoff
        return self._imported_times.count_expired_lines(retention_cutoff), retention_cutoff

    async def _ingest_batch(self, batch: RecordBatch) -> None:
        events = await self._pipeline.ingest_batches(
            {_SOURCE_PARTITION: batch}, max_event_time=self._pinned_time
        )
        if self._pipeline.replica.versioned_settings.settings.retention:
            self._imported_times.record_events(events)
        self._batch_ingested.release()

    async def _process_source(
        self, source: AsyncIterable[RecordBatch], is_live: bool, stop_event: asyncio.Event | None
    ) -> None:
        """Claim all shards, ingest `source`, and drain the pipeline. Returning ends the run."""
        pipeline = self._pipeline
        await self._agents.started.wait()
        self._agents.app.flow_control.resume()
        await pipeline.set_lagging(_SOURCE_PARTITION, not is_live)
        await pipeline.shard_manager.assign_shards(list(range(SHARD_COUNT)))
        await pipeline.record_inputs_registered()

        forwarding_task = asyncio.create_task(self._forward_batches(source))
        try:
            if stop_event:
                await wait_until_set(stop_event, monitored_task=forwarding_task)
            else:
                await forwarding_task
        finally:
            await cancel_tasks([forwarding_task])

        self._service.stop_accepting_events()
        await pipeline.set_lagging(_SOURCE_PARTITION, False)
        await pipeline.wait_until_idle()
        await pipeline.maintenance.save_sold_item_count()
        await pipeline.maintenance.purge_erased_data()
        await self._backlog_sink.wait_until_written(_BACKLOG_TIMEOUT if stop_event else None)

    async def _forward_batches(self, source: AsyncIterable[RecordBatch]) -> None:
        # Only one batch is in flight, so that the agents together preserve the source's order.
        async for batch in source:
            await self._channels[batch.kind].put(batch)
            await self._batch_ingested.acquire()
        await self._pipeline.set_lagging(_SOURCE_PARTITION, False)
