"""Run the pipeline between Kafka's input and output topics. Each run loads its state from Redis."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, get_args

from store.admin.migration import migrate_store
from store.core.client import REDIS_ERRORS
from store.core.health import NO_APPEND_ONLY_MESSAGE, check_health
from store.core.store import Store, open_store
from store.event_log.recovery import (
    has_stored_offsets,
    is_new_server,
    restrict_recovery_to_topics,
    start_recovery,
)
from streams.common.errors import BrokerError
from streams.common.settings import StreamSettings, TopicRole
from streams.kafka.connection import translate_kafka_errors
from streams.kafka.ingress import KafkaIngress
from streams.kafka.producer import open_producer
from streams.kafka.sink import KafkaSink
from streams.kafka.topics import ensure_topics, fetch_input_offsets
from streams.pipeline.pipeline import Pipeline
from streams.queries.service import Service
from streams.replica.replica import Replica
from streams.runtime.group_member import GroupMember
from streams.runtime.settings_merger import SettingsMerger
from streams.shards.publisher import InFlightLists

_log = logging.getLogger(__name__)

_SHUTDOWN_TIMEOUT = 3.0  # seconds


class Worker:
    """A Kafka worker. It holds the state that must persist when `run` is called again after a failure."""

    def __init__(self, given_values: dict[str, Any], settings: StreamSettings, service: Service) -> None:
        self._settings = settings
        self._settings_merger = SettingsMerger(given_values)
        self._service = service
        self._in_flight_lists = InFlightLists()
        self.has_started = False  # Redis and Kafka have both responded at least once.
        self.should_drain_on_stop = False  # A pipeline is open, so a stop must wait for it to drain.

    async def run(self, stop_event: asyncio.Event) -> None:
        """Load the replica, join the consumer group, and run until `stop_event` is set or a task fails."""
        settings = self._settings
        async with translate_kafka_errors(settings), open_store(settings.redis, settings.prefix) as store:
            await self._prepare_servers(store)
            replica = await Replica.load(store)
            fields = {"event": "loaded", "users": len(replica.index.users)}
            _log.info("Loaded %(users)d users from Redis. Joining the group.", fields)
            async with self._open_pipeline(replica) as (pipeline, ingress):
                del replica  # A reload must free it.
                member = GroupMember(pipeline, settings)
                with self._service.attach_pipeline(pipeline, ingress, member.get_lag):
                    await member.run(stop_event)

    async def _prepare_servers(self, store: Store) -> None:
        """Check Redis, create the topics, store the settings, and start recovery if Redis has restarted."""
        health = await check_health(store)
        input_topics = self._settings.get_input_topics()
        existing_topics = await ensure_topics(self._settings, create=get_args(TopicRole))
        if missing_topics := input_topics.keys() - existing_topics:
            raise BrokerError(
                f"Kafka has no topic {missing_topics.pop()} that we may read. Check --orders-topic."
            )
        if not self.has_started and not health.append_only:
            _log.warning(NO_APPEND_ONLY_MESSAGE, {"event": "no_append_only"})
        # This stops the previous release's workers, so it follows the checks that a wrong setting fails.
        await migrate_store(store)
        await self._settings_merger.apply_settings(store)
        self.has_started = True
        if await is_new_server(store):
            await self._start_recovery(store)
        await restrict_recovery_to_topics(store, list(input_topics))
        await self._in_flight_lists.request_resend(store)

    async def _start_recovery(self, store: Store) -> None:
        input_offsets = await fetch_input_offsets(self._settings)
        # Before the first run nothing is published, so a new list cannot replace a more recent one.
        has_run_before = input_offsets.has_commits or await has_stored_offsets(store)
        end_offsets = input_offsets.end_offsets if has_run_before else {}
        if partition_count := await start_recovery(store, end_offsets):
            message = (
                "Redis may have lost its last writes. Lists wait until %(partitions)d partitions are read."
            )
            _log.warning(message, {"event": "recovering", "partitions": partition_count})

    @asynccontextmanager
    async def _open_pipeline(self, replica: Replica) -> AsyncIterator[tuple[Pipeline, KafkaIngress]]:
        """Yield a pipeline over `replica` and its ingress. Afterwards, release what it held in Redis."""
        pipeline = None
        store = replica.store
        service = self._service
        self.should_drain_on_stop = True
        try:
            async with open_producer(self._settings) as producer:
                sink = KafkaSink(producer, store, self._settings)
                pipeline = Pipeline(
                    self._settings,
                    replica,
                    sink,
                    service.metrics,
                    self._in_flight_lists,
                    serves_queries=service.serves_queries,
                )
                del replica  # A reload must free it.
                yield pipeline, KafkaIngress(producer, pipeline.log, self._settings)
        finally:
            self.should_drain_on_stop = False
            final_replica = pipeline.replica if pipeline else replica  # noqa: F821
            # If Redis is emptied, the next run restores the group's latest settings, not this worker's own.
            self._settings_merger.record_settings_in_force(final_replica.versioned_settings)
            with suppress(*REDIS_ERRORS):
                async with asyncio.timeout(_SHUTDOWN_TIMEOUT):
                    await self._in_flight_lists.request_resend(store)
                    await final_replica.reader.release(final_replica.position)
                    await self._settings_merger.unregister_worker(store)
