"""Produce the events received over HTTP to the input topics, so that Kafka can replay them like others."""

import asyncio
import logging

from aiokafka.errors import MessageSizeTooLargeError

from store.core.client import REDIS_ERRORS
from store.event_log.log import EventLog
from streams.common.settings import StreamSettings
from streams.kafka.producer import Producer
from streams.kafka.record_keys import create_unique_records, extract_partition_keys
from streams.kafka.topics import format_partition_name
from streams.messages.record_batch import RecordBatch

_log = logging.getLogger(__name__)

# All in seconds.
_SEND_TIMEOUT = 10.0
_INGEST_TIMEOUT = 5.0
_INITIAL_POLL_INTERVAL = 0.001
_MAX_POLL_INTERVAL = 0.1

_POLL_BACKOFF_FACTOR = 1.3


class KafkaIngress:
    """The `Ingress` of a Kafka worker."""

    def __init__(self, producer: Producer, log: EventLog, settings: StreamSettings) -> None:
        self._producer = producer
        self._log = log
        self._settings = settings

    async def submit_batch(self, batch: RecordBatch) -> bool:
        """Produce `batch` to Kafka. Return True if it also reaches the event log within `_INGEST_TIMEOUT`.

        Raises `MessageSizeTooLargeError`, with a message for the client, if the topic refuses a record.
        """
        topic = self._settings.get_topic_name(batch.kind)
        try:
            async with asyncio.timeout(_SEND_TIMEOUT):
                end_offsets = await self._send_batch(topic, batch)
        except TimeoutError:
            fields = {"event": "send_failed", "topic": topic, "seconds": _SEND_TIMEOUT}
            _log.error("Kafka did not acknowledge a send to %(topic)s within %(seconds)g s.", fields)
            raise
        try:
            async with asyncio.timeout(_INGEST_TIMEOUT):
                for partition, end_offset in end_offsets.items():
                    await self._wait_until_ingested(format_partition_name(topic, partition), end_offset)
        except REDIS_ERRORS:  # These include TimeoutError.
            return False
        return True

    async def _send_batch(self, topic: str, batch: RecordBatch) -> dict[int, int]:
        """Produce `batch` to `topic`, and return the offset after its last record in each partition."""
        records = create_unique_records(batch.values)
        outcome = "No event was stored."
        oversized_indexes = await self._producer.find_oversized_records(topic, records)
        if not oversized_indexes:
            partition_keys = extract_partition_keys(batch.kind, batch.values)
            end_offsets, oversized_indexes = await self._producer.send(
                topic, records, batch.timestamps[0], partition_keys=partition_keys
            )
            if not oversized_indexes:
                return end_offsets
            if end_offsets:  # The limit was unknown until the broker refused a record.
                outcome = "The events that fit were stored."
        message = f"The events at indexes {oversized_indexes} exceed max.message.bytes of {topic}. {outcome}"
        _log.error("%(error)s", {"event": "send_failed", "topic": topic, "error": message})
        raise MessageSizeTooLargeError(message)

    async def _wait_until_ingested(self, partition_name: str, end_offset: int) -> None:
        poll_interval = _INITIAL_POLL_INTERVAL
        while True:
            stored_offset, _ = await self._log.get_partition_offset(partition_name)
            if stored_offset >= end_offset:
                return
            poll_interval = min(poll_interval * _POLL_BACKOFF_FACTOR, _MAX_POLL_INTERVAL)
            await asyncio.sleep(poll_interval)
