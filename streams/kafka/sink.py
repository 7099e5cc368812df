"""Produce the pipeline's lists, notifications and rejections to their Kafka topics."""

import logging
from collections.abc import Callable

import msgspec

from store.core.store import Store
from store.tables.lists import OutgoingList, record_partition_count
from store.tables.notifications import UserMessage
from streams.common.errors import BrokerError
from streams.common.settings import StreamSettings
from streams.kafka.producer import Producer, ProducerRecord
from streams.kafka.record_keys import create_unique_records
from streams.kafka.truncation import truncate_list, truncate_notification, truncate_rejection
from streams.messages.schemas import Rejection

_log = logging.getLogger(__name__)


class KafkaSink:
    """The `Sink` of a Kafka worker. Each method returns once the broker has acknowledged every record."""

    def __init__(self, producer: Producer, store: Store, settings: StreamSettings) -> None:
        self._producer = producer
        self._store = store
        self._settings = settings
        self._recorded_partition_count = 0

    async def publish_lists(self, lists: list[OutgoingList]) -> None:
        """Produce `lists`, keyed by user id. A tombstone has no value, so its version is in a header."""
        topic = self._settings.get_topic_name("recommendations")
        records: list[ProducerRecord] = []
        tombstones: list[ProducerRecord] = []
        for user_id, version, message in lists:
            if message is None:
                tombstone: ProducerRecord = (user_id.encode(), None, [("version", b"%d" % version)])
                records.append(tombstone)
                tombstones.append(tombstone)
            else:
                records.append((user_id.encode(), message, []))

        partition_count = await self._producer.count_partitions(topic)
        all_partition_counts = []
        if tombstones or partition_count != self._recorded_partition_count:
            all_partition_counts = await record_partition_count(self._store, partition_count)
            self._recorded_partition_count = partition_count
        await self._send_records(topic, records, truncate_list, partition_count)
        if tombstones:
            # Compaction works within a partition, and adding partitions moves a key to another one.
            # So each partition that may hold an older list of the user needs the tombstone too.
            for previous_count in all_partition_counts:
                if previous_count < partition_count:
                    await self._send_records(topic, tombstones, truncate_list, previous_count)

    async def send_notifications(self, notifications: list[UserMessage]) -> None:
        """Produce `notifications`, keyed by user id."""
        records: list[ProducerRecord] = [
            (user_id.encode(), message, []) for user_id, message in notifications
        ]
        await self._send_records(
            self._settings.get_topic_name("notifications"), records, truncate_notification
        )

    async def send_rejections(self, rejections: list[Rejection]) -> None:
        """Produce `rejections` as JSON, in order on one partition for each input partition."""
        topic = self._settings.get_topic_name("rejected")
        records = create_unique_records(list(map(msgspec.json.encode, rejections)))
        partition_keys = [f"{rejection.topic}:{rejection.partition}".encode() for rejection in rejections]
        await self._send_records(topic, records, truncate_rejection, partition_keys=partition_keys)

    async def _send_records(
        self,
        topic: str,
        records: list[ProducerRecord],
        truncate: Callable[[bytes], bytes],
        partition_count: int = 0,
        partition_keys: list[bytes] | None = None,
    ) -> None:
        """Produce `records`, applying `truncate` to a value until it fits the size limit of `topic`.

        An oversized record would otherwise block all output, because the pipeline retries until delivery.
        """
        truncated_count = 0
        while records:
            _, oversized_indexes = await self._producer.send(
                topic, records, partition_count=partition_count, partition_keys=partition_keys
            )
            truncated_count = max(truncated_count, len(oversized_indexes))
            records = [_truncate_record(topic, records[index], truncate) for index in oversized_indexes]
            partition_keys = partition_keys and [partition_keys[index] for index in oversized_indexes]
        if truncated_count:
            fields = {"event": "truncated", "topic": topic, "records": truncated_count}
            _log.warning("Truncated %(records)d records to fit max.message.bytes of %(topic)s.", fields)


def _truncate_record(
    topic: str, record: ProducerRecord, truncate: Callable[[bytes], bytes]
) -> ProducerRecord:
    key, value, headers = record
    if value is None or len(truncated_value := truncate(value)) >= len(value):
        raise BrokerError(f"max.message.bytes of {topic} is too small for a minimal record. Increase it.")
    return key, truncated_value, headers
