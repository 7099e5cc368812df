"""Worker processes between Kafka and Redis, driven through confluent-kafka, an independent client."""

import asyncio
import json
import subprocess

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec

from store.core.store import open_store
from store.tables.rows import inspect_user
from tests.support.commands import COMMAND, run_freshrec, wait_until
from tests.support.pipeline_harness import get_item_ids
from tools.kafka import can_run_kafka

TOPIC_ROLES = ("purchases", "items", "recommendations", "notifications", "rejected")


class Cluster:
    """The workers, topics and store of one `prefix`. Exiting the context kills the workers.

    `kafka` is the broker's HOST:PORT. Worker logs are written to `log_directory`, and printed on exit if
    `show_logs` is true.
    """

    def __init__(self, kafka, redis_url, prefix, log_directory, show_logs=True):
        self.kafka = kafka
        self.redis_url = redis_url
        self.prefix = prefix
        self.flags = ["--kafka", kafka, "--prefix", prefix]
        self._log_directory = log_directory
        self._show_logs = show_logs
        self._workers = []
        self._consumers_by_role = {}
        self._records_by_role = {}
        log_directory.mkdir(exist_ok=True)

    def __enter__(self):
        if not can_run_kafka():  # The mock cluster creates a topic only on a producer's metadata request.
            for role in TOPIC_ROLES:
                self.create_producer().list_topics(self.get_topic_name(role), timeout=10)
        return self

    def __exit__(self, *_):
        for worker in self._workers:
            worker.kill()
            worker.wait()
            if self._show_logs:
                print(worker.log_path.read_text())
        self.reset_consumers()

    def get_topic_name(self, role):
        """Return the name of the topic for `role`, such as "purchases"."""
        return f"{self.prefix}.{role}"

    def start_worker(self, *flags, wait=True):
        """Start `freshrec worker` with `flags` and, if `wait` is true, wait until it is ready.

        Return its `Popen`, with the path of its log added as `log_path`.
        """
        log_path = self._log_directory / f"worker-{len(self._workers)}.log"
        command = [*COMMAND, "worker", "--redis", self.redis_url, *self.flags, *map(str, flags)]
        with log_path.open("w") as log_file:
            worker = subprocess.Popen(command, stderr=log_file)
        worker.log_path = log_path
        self._workers.append(worker)
        if wait:
            self.wait_for_log(worker, "Ready")
        return worker

    def get_status(self):
        """Return the decoded output of `freshrec status --json`."""
        return json.loads(run_freshrec("status", "--json", "--redis", self.redis_url, *self.flags).stdout)

    def wait_for_log(self, worker, text, count=1):
        """Wait until `worker` has logged `text` at least `count` times. Raise RuntimeError if it exits."""

        def check_log():
            if worker.poll() is not None:
                raise RuntimeError(f"The worker exited: {worker.log_path.read_text()}")
            assert worker.log_path.read_text().count(text) >= count

        wait_until(check_log)

    def create_producer(self, options=None):
        """Return a new producer with an unbounded queue and the librdkafka `options`."""
        defaults = {"bootstrap.servers": self.kafka, "queue.buffering.max.messages": 0}
        return Producer(defaults | (options or {}))

    def create_admin_client(self):
        """Return a new admin client. Keep a reference to it until its requests complete."""
        return AdminClient({"bootstrap.servers": self.kafka})

    def produce(self, events, role="purchases", options=None, **record_options):
        """Send `events` to the topic for `role`, and wait for their acknowledgement.

        Bytes and None are sent unchanged, and anything else as JSON. `options` configure the producer, and
        `record_options`, such as `partition` and `key`, apply to every record.
        """
        producer = self.create_producer(options)
        delivery_errors = []

        def record_delivery(error, _record):
            if error:
                delivery_errors.append(error)

        for event in events:
            value = event if event is None or isinstance(event, bytes) else json.dumps(event)
            producer.produce(self.get_topic_name(role), value, on_delivery=record_delivery, **record_options)
        assert producer.flush(60) == 0
        assert not delivery_errors

    def create_topic(self, role, partition_count, config=None):
        """Create the topic for `role` with the topic-level `config`, and return its name."""
        topic = self.get_topic_name(role)
        admin_client = self.create_admin_client()
        admin_client.create_topics([NewTopic(topic, partition_count, config=config or {})])[topic].result()
        latest_offsets = {
            TopicPartition(topic, index): OffsetSpec.latest() for index in range(partition_count)
        }

        def check_leaders():
            requests = admin_client.list_offsets(latest_offsets).values()
            assert not any(request.exception() for request in requests)

        wait_until(check_leaders)
        return topic

    def delete_group(self):
        """Delete the workers' consumer group, as Kafka does when its commits expire. It must be empty."""
        admin_client = self.create_admin_client()
        admin_client.delete_consumer_groups([self.prefix])[self.prefix].result()

    def delete_topic(self, role):
        """Delete the topic for `role`."""
        admin_client = self.create_admin_client()
        (request,) = admin_client.delete_topics([self.get_topic_name(role)]).values()
        request.result()

    def delete_records(self, role, *, partition, before_offset):
        """Delete the records below `before_offset` in a `partition` of the topic for `role`."""
        admin_client = self.create_admin_client()
        first_retained = TopicPartition(self.get_topic_name(role), partition, before_offset)
        (request,) = admin_client.delete_records([first_retained]).values()
        request.result()

    def read_records(self, role):
        """Return every record that the topic for `role` has received so far."""
        if role not in self._consumers_by_role:
            self._consumers_by_role[role] = self._create_consumer(self.get_topic_name(role))
        records = self._records_by_role.setdefault(role, [])
        while new_records := self._consumers_by_role[role].consume(10_000, timeout=0.1):
            records += [record for record in new_records if not record.error()]
        return records

    def reset_consumers(self):
        """Make `read_records` start from offset 0 again, and discover any added partitions."""
        for consumer in self._consumers_by_role.values():
            consumer.close()
        self._consumers_by_role = {}
        self._records_by_role = {}

    def read_lists(self):
        """Return each user's last list message, or None for a tombstone, as compaction would retain it."""
        records = sorted(self.read_records("recommendations"), key=lambda record: record.timestamp())
        last_values = {record.key().decode(): record.value() for record in records}
        return {user_id: value and json.loads(value) for user_id, value in last_values.items()}

    def wait_for_lists(self, expected):
        """Wait until the published lists equal `expected`, which maps user ids to item ids or to None."""

        def check_lists():
            actual = {
                user_id: message and get_item_ids(message) for user_id, message in self.read_lists().items()
            }
            mismatches = [
                (user_id, actual.get(user_id, "unpublished"), expected.get(user_id))
                for user_id in actual.keys() | expected.keys()
                if actual.get(user_id, "unpublished") != expected.get(user_id)
            ]
            assert not mismatches, f"{len(mismatches)} differ; (user, actual, expected) = {mismatches[0]}"

        wait_until(check_lists)

    def inspect_users(self, user_ids):
        """Return the stored state of each of `user_ids`, or None for an unknown user."""

        async def read_users():
            async with open_store(self.redis_url, self.prefix) as store:
                return {user_id: await inspect_user(store, user_id) for user_id in user_ids}

        return asyncio.run(read_users())

    def _create_consumer(self, topic):
        consumer = Consumer(
            {
                "bootstrap.servers": self.kafka,
                "group.id": "test",
                "enable.auto.commit": False,
                "fetch.wait.max.ms": 20,
            }
        )
        partitions = consumer.list_topics(topic, timeout=10).topics[topic].partitions
        consumer.assign([TopicPartition(topic, partition, 0) for partition in partitions])
        return consumer
