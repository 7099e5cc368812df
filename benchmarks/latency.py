"""The latency from a purchase to its buyer's list under constant load, against a bare Kafka echo."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np
from confluent_kafka import Producer

from benchmarks.logs import generate_single_purchase_log
from benchmarks.results import Result, format_number
from benchmarks.servers import FIRST_MESSAGE_TIMEOUT, Servers, run_python
from benchmarks.timing import measure_interleaved
from streams.common.settings import StreamSettings

_WARM_UP_SECONDS = 4
_MEASURED_SECONDS = 10
_DRAIN_TIMEOUT = 60  # seconds after the last purchase
_MAX_ECHO_RATIO = 5  # The target is this multiple of the echo's latency, plus the refresh period.
_SECONDS_PER_DAY = 86_400
# Boundaries of a few seconds make purchases and items change time group during the measurement.
_SHORT_BOUNDARY_FLAGS = (
    "--purchase-boundaries",
    f"{2 / _SECONDS_PER_DAY},{5 / _SECONDS_PER_DAY}",
    "--launch-boundaries",
    f"{6 / _SECONDS_PER_DAY},{9 / _SECONDS_PER_DAY}",
)


def measure_latency(servers: Servers, events_per_second: float, run_count: int) -> Iterator[Result]:
    """Yield a worker's p99 latency at `events_per_second`, with the default and with short boundaries."""

    def measure_echo() -> float:
        prefix = servers.create_topics()
        with run_python("-m", "benchmarks.echo", servers.kafka_address, prefix):
            return _measure_p99_ms(servers, prefix, events_per_second)

    def measure_worker(*flags: str) -> float:
        prefix = servers.create_topics()
        with run_python(*servers.get_worker_arguments(prefix), *flags):
            return _measure_p99_ms(servers, prefix, events_per_second)

    worker_measurements = {
        "Purchase to list, p99 ms": partial(measure_worker),
        "The same while groups shift": partial(measure_worker, *_SHORT_BOUNDARY_FLAGS),
    }
    p99_ms = measure_interleaved(run_count, {"echo": measure_echo, **worker_measurements})
    input_name = f"{format_number(events_per_second, 2)} new users/s"
    max_ratio = _MAX_ECHO_RATIO + round(1000 * StreamSettings().refresh_period / p99_ms["echo"], 1)
    for label in worker_measurements:
        yield Result(label, input_name, p99_ms[label], p99_ms["echo"], "bare echo", max_ratio=max_ratio)


def _measure_p99_ms(servers: Servers, prefix: str, events_per_second: float) -> float:
    """Send new users' purchases at `events_per_second`, and return the p99 time to their first message."""
    log = generate_single_purchase_log(round(events_per_second * (_WARM_UP_SECONDS + _MEASURED_SECONDS)))
    user_count = len(log.user_ids)
    topic = f"{prefix}.purchases"
    producer = Producer({"bootstrap.servers": servers.kafka_address, "linger.ms": 2})
    subscriber = servers.create_subscriber(prefix)
    # One round trip shows that the process under test has started.
    producer.produce(topic, b'{"user_id": "first", "item_id": "i0"}', b"first")
    subscriber.consume(num_messages=1, timeout=FIRST_MESSAGE_TIMEOUT)

    # Latency counts from the scheduled send time, so that a slow sender cannot lower it.
    scheduled_times: dict[bytes | None, float] = {}
    latencies: dict[bytes | None, float] = {}
    start_time = time.perf_counter()
    deadline = start_time + _WARM_UP_SECONDS + _MEASURED_SECONDS + _DRAIN_TIMEOUT
    while len(latencies) < user_count:
        if time.perf_counter() > deadline:
            raise RuntimeError(f"{user_count - len(latencies):,} users had no list after {_DRAIN_TIMEOUT} s.")
        due_count = min(int((time.perf_counter() - start_time) * events_per_second), user_count)
        for row in range(len(scheduled_times), due_count):
            user_id = log.user_ids[row].encode()
            item_id = log.item_ids[row].encode()
            scheduled_times[user_id] = start_time + row / events_per_second
            producer.produce(topic, b'{"user_id": "%b", "item_id": "%b"}' % (user_id, item_id), user_id)
        producer.poll(0)
        for record in subscriber.consume(num_messages=1000, timeout=0.001):
            key = record.key()
            if key in scheduled_times:
                latencies.setdefault(key, time.perf_counter() - scheduled_times[key])
    subscriber.close()
    producer.flush()

    warm_up_end = start_time + _WARM_UP_SECONDS
    samples = [latencies[key] for key, send_time in scheduled_times.items() if send_time > warm_up_end]
    return 1000 * float(np.quantile(samples, 0.99))
