"""Produce generated records continuously, and keep a copy of every valid event."""

import itertools
import json
import random
import threading
import zlib

from store.core.leases import compute_shard
from tests.faults.generator import EventGenerator, InputRecord

PARTITION_COUNT = 8
_RECORDS_PER_SECOND = 200
_RECORDS_PER_BURST = 10


class LoadGenerator:
    """While its context is entered, a thread produces records to the input topics of `cluster`."""

    def __init__(self, cluster, seed):
        self.events = {"purchases": [], "items": []}  # the valid events, all dated, by topic role
        self.invalid_record_locations = set()  # (topic, partition, offset)
        self.sent_count = 0
        self._cluster = cluster
        self._rng = random.Random(seed)
        self._producer = cluster.create_producer(
            {
                "enable.idempotence": True,
                "message.timeout.ms": 0,
                "reconnect.backoff.max.ms": 200,
                "log_level": 0,
            }
        )
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._produce_until_stopped)
        self._probe_user_ids = (f"probe-{index}" for index in itertools.count())
        self._delivery_errors = []
        self._generator = EventGenerator(seed)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join()
        for record in self._generator.generate_last_records():
            self._send_record(record, self._choose_partition(record))
        assert self._producer.flush(120) == 0
        assert not self._delivery_errors

    def send_probes(self):
        """Send each partition a purchase by a new user of its shards, and return the ids of those users."""
        user_ids = [self._create_probe_user_id(partition) for partition in range(PARTITION_COUNT)]
        time = self._generator.current_time
        for partition, user_id in enumerate(user_ids):
            purchase = {"user_id": user_id, "item_id": f"i{partition}", "timestamp": time}
            self._send_record(InputRecord("purchases", purchase), partition)
        return user_ids

    def _create_probe_user_id(self, partition):
        while True:
            user_id = next(self._probe_user_ids)
            if compute_shard(user_id) % PARTITION_COUNT == partition:
                return user_id

    def _produce_until_stopped(self):
        while not self._stop_event.is_set():
            for burst in itertools.batched(self._generator.generate_step(), _RECORDS_PER_BURST, strict=False):
                for record in burst:
                    self._send_record(record, self._choose_partition(record))
                self._producer.poll(0)
                self._stop_event.wait(len(burst) / _RECORDS_PER_SECOND)

    def _choose_partition(self, record):
        if record.role == "items":
            return 0
        if record.key:
            return zlib.crc32(record.key.encode()) % PARTITION_COUNT
        return self._rng.randrange(PARTITION_COUNT)

    def _send_record(self, record, partition):
        is_valid = isinstance(record.event, dict)

        def record_delivery(error, message):
            self.sent_count += 1
            if error:
                self._delivery_errors.append(error)
            elif not is_valid:
                self.invalid_record_locations.add((message.topic(), message.partition(), message.offset()))

        value = record.event
        if is_valid:
            self.events[record.role].append(record.event)
            value = json.dumps(record.event | ({"timestamp": None} if record.record_time else {}))
        self._producer.produce(
            self._cluster.get_topic_name(record.role),
            value,
            key=record.key,
            partition=partition,
            timestamp=record.record_time or 0,  # 0 is the current time.
            on_delivery=record_delivery,
        )
