"""Clients of the benchmarks' Kafka and Redis, and control of the processes under test."""

import math
import os
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic
from prometheus_client.parser import text_string_to_metric_families

from tools.processes import LOOPBACK, find_free_port

type Process = subprocess.Popen[bytes]

FIRST_MESSAGE_TIMEOUT = 120  # seconds for a process to start and publish
_WAIT_TIMEOUT = 1800  # seconds
_IDLE_CHECK_COUNT = 3
_IDLE_CHECK_INTERVAL = 0.5  # seconds
_PARTITION_COUNT = 8
_RECORDS_PER_FLUSH = 200_000
_STDERR_TAIL_BYTES = 4000
_REPOSITORY_ROOT = Path(__file__).parents[1]


class HttpServer(NamedTuple):
    """A child process that serves HTTP at `url`."""

    process: Process
    url: str

    def is_ready(self) -> bool:
        """Return True if /readyz succeeds. Raise RuntimeError if the process has exited."""
        if self.process.poll() is not None:
            raise RuntimeError(f"The server at {self.url} exited with status {self.process.returncode}.")
        with suppress(OSError), urlopen(f"{self.url}/readyz"):
            return True
        return False

    def get_metric(self, name: str) -> float:
        """Return the largest sample of the Prometheus metric `name`, or NaN if it has none."""
        with urlopen(f"{self.url}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        values = [sample.value for family in families for sample in family.samples if sample.name == name]
        return max(values, default=math.nan)

    def wait_until_idle(self) -> None:
        """Wait until the server is ready and has no stale lists."""
        wait_until(self.is_ready)
        for _ in range(_IDLE_CHECK_COUNT):  # Training or deferred changes may start another full scan.
            time.sleep(_IDLE_CHECK_INTERVAL)
            wait_until(lambda: self.get_metric("freshrec_list_age_seconds") == 0, _IDLE_CHECK_INTERVAL)


class Servers(NamedTuple):
    """The Kafka broker and the Redis server that all measurements share, each under its own prefix."""

    kafka_address: str
    redis_url: str

    def create_topics(self) -> str:
        """Create the purchases and recommendations topics of a new prefix, and return that prefix."""
        prefix = f"bench-{uuid.uuid4().hex[:8]}"
        admin = AdminClient({"bootstrap.servers": self.kafka_address})
        topics = [NewTopic(f"{prefix}.{role}", _PARTITION_COUNT) for role in ("purchases", "recommendations")]
        for future in admin.create_topics(topics).values():
            future.result()
        return prefix

    def get_flags(self, prefix: str) -> list[str]:
        """Return the flags that connect a freshrec command to both servers under `prefix`."""
        return ["--kafka", self.kafka_address, "--redis", self.redis_url, "--prefix", prefix]

    def get_worker_arguments(self, prefix: str) -> list[str]:
        """Return the Python arguments that start a worker for `prefix`."""
        return ["-m", "freshrec", "worker", *self.get_flags(prefix)]

    def produce_purchases(self, prefix: str, records: Iterable[bytes]) -> None:
        """Produce `records` to the purchases topic of `prefix`, and wait for their delivery."""
        producer = Producer({"bootstrap.servers": self.kafka_address, "queue.buffering.max.messages": 0})
        topic = f"{prefix}.purchases"
        for record_count, record in enumerate(records, 1):
            producer.produce(topic, record)
            if record_count % _RECORDS_PER_FLUSH == 0:
                producer.flush()
        producer.flush()

    def create_subscriber(self, prefix: str) -> Consumer:
        """Return a consumer of the recommendations topic of `prefix`, at offset 0 of every partition."""
        consumer = Consumer(
            {"bootstrap.servers": self.kafka_address, "group.id": "bench", "fetch.wait.max.ms": 10}
        )
        topic = f"{prefix}.recommendations"
        consumer.assign([TopicPartition(topic, partition, 0) for partition in range(_PARTITION_COUNT)])
        return consumer


@contextmanager
def run_python(*arguments: object, stdout: int = subprocess.PIPE) -> Iterator[Process]:
    """Run Python with `arguments` in a temporary directory, and kill it on exit.

    If the body raises, the end of the process's stderr is printed.
    """
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(_REPOSITORY_ROOT)}
    with (
        tempfile.TemporaryDirectory() as directory,
        tempfile.TemporaryFile() as stderr,
        subprocess.Popen(command, stdout=stdout, stderr=stderr, cwd=directory, env=environment) as process,
    ):
        try:
            yield process
        except Exception:
            stderr.seek(0)
            sys.stderr.buffer.write(stderr.read()[-_STDERR_TAIL_BYTES:])
            raise
        finally:
            process.kill()


@contextmanager
def run_http_server(*arguments: object) -> Iterator[HttpServer]:
    """Run Python with `arguments` and an `--http` flag for a free loopback port. It may not be ready yet."""
    address = f"{LOOPBACK}:{find_free_port()}"
    with run_python(*arguments, "--http", address, stdout=subprocess.DEVNULL) as process:
        yield HttpServer(process, f"http://{address}")


def wait_until(predicate: Callable[[], bool], interval: float = 0.05) -> None:
    """Call `predicate` every `interval` seconds until it returns True, or raise TimeoutError."""
    deadline = time.monotonic() + _WAIT_TIMEOUT
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(f"The predicate is still false after {_WAIT_TIMEOUT} s.")
        time.sleep(interval)
