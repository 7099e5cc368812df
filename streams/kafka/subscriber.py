"""Read an output topic without a consumer group."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition

from store.tables.notifications import UserMessage
from streams.common.errors import BrokerError
from streams.common.settings import StreamSettings, TopicRole
from streams.kafka.connection import get_client_options, translate_kafka_errors
from streams.kafka.throttled_consumer import RawRecordConsumer
from streams.kafka.topics import ensure_topics
from streams.messages.schemas import encode_tombstone

_FETCH_TIMEOUT_MS = 500
_MAX_RECORDS_PER_FETCH = 2000


async def read_topic(settings: StreamSettings, topic: str, follow: bool) -> AsyncIterator[list[UserMessage]]:
    """Yield the messages of `topic` from its start to its current end, or indefinitely with `follow`."""
    async with _open_consumer(settings, topic, "earliest") as consumer:
        end_offsets = await consumer.end_offsets(list(consumer.assignment()))
        while follow or await _has_unread_records(consumer, end_offsets):
            yield await _fetch_messages(consumer)


class KafkaFeeds:
    """The `FeedSource` of a Kafka worker.

    Each subscriber has its own consumer, so a slow one needs no buffer and misses no message.
    """

    def __init__(self, settings: StreamSettings) -> None:
        self._settings = settings

    @asynccontextmanager
    async def subscribe(self, feed: TopicRole) -> AsyncIterator[AsyncIterator[list[UserMessage]]]:
        """Yield an iterator over the messages that any worker publishes to `feed` from now on."""
        topic = self._settings.get_topic_name(feed)
        async with _open_consumer(self._settings, topic, "latest") as consumer:
            await consumer.seek_to_end()
            yield _read_until_reassigned(consumer)


@asynccontextmanager
async def _open_consumer(
    settings: StreamSettings, topic: str, offset_reset: str
) -> AsyncIterator[AIOKafkaConsumer]:
    async with translate_kafka_errors(settings):
        if topic not in await ensure_topics(settings):
            raise BrokerError(
                f"Kafka at {settings.kafka} has no topic {topic}. Start a worker, or check --prefix."
            )
        consumer = RawRecordConsumer(
            topic,
            **get_client_options(settings),
            auto_offset_reset=offset_reset,
            isolation_level="read_committed",
        )
        try:
            await consumer.start()
            yield consumer
        finally:
            await consumer.stop()


async def _has_unread_records(consumer: AIOKafkaConsumer, end_offsets: dict[TopicPartition, int]) -> bool:
    positions = {partition: await consumer.position(partition) for partition in end_offsets}
    return any(positions[partition] < end_offset for partition, end_offset in end_offsets.items())


async def _read_until_reassigned(consumer: AIOKafkaConsumer) -> AsyncIterator[list[UserMessage]]:
    """Adding partitions resets every position, so the iterator ends there to signal a possible gap."""
    initial_assignment = consumer.assignment()
    while consumer.assignment() == initial_assignment:
        yield await _fetch_messages(consumer)


async def _fetch_messages(consumer: AIOKafkaConsumer) -> list[UserMessage]:
    fetched = await consumer.getmany(timeout_ms=_FETCH_TIMEOUT_MS, max_records=_MAX_RECORDS_PER_FETCH)
    return [_convert_record(record) for records in fetched.values() for record in records]


def _convert_record(record: Any) -> UserMessage:
    user_id = (record.key or b"").decode(errors="replace")
    if record.value is None:
        version = dict(record.headers).get("version")
        return UserMessage(user_id, encode_tombstone(user_id, int(version) if version else None))
    return UserMessage(user_id, record.value)
