"""Consume the recommendations topic, keeping both each user's highest version and their last record."""

import json
import threading
from typing import NamedTuple

from confluent_kafka import Consumer, TopicPartition

from tests.faults.load import PARTITION_COUNT
from tests.support.pipeline_harness import get_item_ids


class ReceivedList(NamedTuple):
    """One record of the recommendations topic."""

    version: int
    item_ids: list[str] | None  # None for a tombstone


class Subscriber:
    """While its context is entered, a thread consumes the recommendations topic of `cluster`."""

    def __init__(self, cluster):
        self.highest_version_lists = {}  # by user id, as a subscriber that compares versions sees them
        self.last_received_lists = {}  # by user id, as compaction retains them
        self.version_conflicts = []  # pairs of different lists with the same user and version
        self.listed_item_ids = set()  # of all records
        self.received_count = 0
        self.superseded_count = 0  # records that arrived after a higher version
        self._consumer = Consumer(
            {
                "bootstrap.servers": cluster.kafka,
                "group.id": "faults",
                "enable.auto.commit": False,
                "reconnect.backoff.max.ms": 200,
                "log_level": 0,
            }
        )
        topic = cluster.get_topic_name("recommendations")
        self._consumer.assign([TopicPartition(topic, partition, 0) for partition in range(PARTITION_COUNT)])
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._consume_until_stopped)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join()
        self._consumer.close()

    def _consume_until_stopped(self):
        while not self._stop_event.is_set():
            for record in self._consumer.consume(5000, 0.05):
                if not record.error():
                    self._handle_record(record)

    def _handle_record(self, record):
        user_id = record.key().decode()
        received = _parse_record(record)
        self.last_received_lists[user_id] = received
        self.listed_item_ids.update(received.item_ids or ())
        highest = self.highest_version_lists.setdefault(user_id, received)
        if received.version > highest.version:
            self.highest_version_lists[user_id] = received
        elif received.version < highest.version:
            self.superseded_count += 1
        elif received != highest:
            self.version_conflicts.append((user_id, highest, received))
        self.received_count += 1


def _parse_record(record):
    if record.value() is None:
        return ReceivedList(int(dict(record.headers())["version"]), None)
    message = json.loads(record.value())
    return ReceivedList(message["version"], get_item_ids(message))
