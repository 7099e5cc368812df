"""A worker's throughput against that of a stock Faust agent that only counts events, and its CPU use.

Each process starts, joins its consumer group and handles one event. It is then suspended while the log is
produced to its topic, and timed from when it resumes, so neither start-up nor the producer is measured.
"""

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import orjson
import redis
from confluent_kafka import Message

from benchmarks.expected import compute_expected_lists
from benchmarks.logs import PurchaseLog
from benchmarks.results import Result
from benchmarks.servers import (
    FIRST_MESSAGE_TIMEOUT,
    HttpServer,
    Process,
    Servers,
    run_http_server,
    run_python,
)
from benchmarks.timing import measure_interleaved
from recommender import Settings
from store.core.keys import Keys

# The seconds without a message after which a worker has finished. Blend publishes nothing while it trains.
_IDLE_TIMEOUTS = {"paper": 2.0, "blend": 4.0}
# A worker's own idle timeout, after which it publishes deferred changes, grows with the number of users.
_USERS_PER_IDLE_SECOND = 5000
_MISSING_LIST_TIMEOUT = 120  # seconds without a message, while there are fewer messages than users
_IDLE_CPU_SECONDS = 5
_WITHHELD_RECORD_COUNT = 20


def measure_throughput(
    servers: Servers, log: PurchaseLog, run_count: int, blend_min_ratio: float | None
) -> Iterator[Result]:
    """Yield the events per second on `log` of blend, whose target is `blend_min_ratio`, and then of paper."""
    benchmark = _ThroughputBenchmark(servers, log)
    rates = measure_interleaved(
        run_count,
        {
            "paper": partial(benchmark.measure_worker, "paper"),
            "blend": partial(benchmark.measure_worker, "blend"),
            "stock": benchmark.measure_stock_agent,
        },
    )
    for ranker, min_ratio in (("blend", blend_min_ratio), ("paper", None)):
        label = f"Pipeline events/s, `{ranker}`"
        yield Result(label, log.name, rates[ranker], rates["stock"], "stock Faust", min_ratio=min_ratio)


def measure_worker_cpu(servers: Servers, log: PurchaseLog) -> Iterator[Result]:
    """Yield the ranking CPU time of the busier of two workers after one purchase, and then idle CPU time."""
    prefix = servers.create_topics()
    records = list(log.encode_records())
    servers.produce_purchases(prefix, records[:-_WITHHELD_RECORD_COUNT])
    max_cpu_seconds = {}
    with ExitStack() as stack:
        workers = []
        for worker_count in (1, 2):
            workers.append(stack.enter_context(run_http_server(*servers.get_worker_arguments(prefix))))
            record = records[-_WITHHELD_RECORD_COUNT // worker_count]
            max_cpu_seconds[worker_count] = _measure_max_ranking_cpu(servers, prefix, workers, record)
        label = "Two workers' ranking CPU each, s"
        yield Result(label, log.name, max_cpu_seconds[2], max_cpu_seconds[1], "one worker", max_ratio=0.6)

        cpu_seconds_before = workers[0].get_metric("process_cpu_seconds_total")
        time.sleep(_IDLE_CPU_SECONDS)
        cpu_seconds = workers[0].get_metric("process_cpu_seconds_total") - cpu_seconds_before
        yield Result("An idle worker's CPU, s", log.name, cpu_seconds, _IDLE_CPU_SECONDS, "elapsed")


def _measure_max_ranking_cpu(
    servers: Servers, prefix: str, workers: list[HttpServer], record: bytes
) -> float:
    """Return the most CPU seconds that any of `workers` uses to refresh its users after `record`."""
    metric_name = "freshrec_ranking_cpu_seconds_total"
    for worker in reversed(workers):
        worker.wait_until_idle()
    totals_before = [worker.get_metric(metric_name) for worker in workers]
    servers.produce_purchases(prefix, [record])
    for worker in workers:
        worker.wait_until_idle()
    totals_after = [worker.get_metric(metric_name) for worker in workers]
    return max(after - before for before, after in zip(totals_before, totals_after, strict=True))


class _ThroughputBenchmark:
    """Measurements of the rate at which a process consumes `log` as a backlog."""

    def __init__(self, servers: Servers, log: PurchaseLog) -> None:
        self._servers = servers
        self._log = log
        self._records = list(log.encode_records())
        self._user_count = len(set(log.user_ids))

    def measure_stock_agent(self) -> float:
        """Return the events per second of the stock agent, timed until it has counted the last event."""
        prefix = self._create_topics_with_first_record()
        record_count = len(self._records)
        arguments = [self._servers.kafka_address, f"{prefix}.purchases", record_count]
        with run_python("-m", "benchmarks.stock_agent", *arguments) as agent:
            assert agent.stdout
            agent.stdout.readline()
            start_time = self._produce_backlog(agent, prefix)
            if int(agent.stdout.readline()) != record_count:
                raise RuntimeError(f"The stock agent did not count all {record_count:,} events.")
            return record_count / (time.time() - start_time)

    def measure_worker(self, ranker: str) -> float:
        """Return the events per second of a worker with `ranker`, timed until its last list arrives."""
        prefix = self._create_topics_with_first_record()
        subscriber = self._servers.create_subscriber(prefix)
        flags = ("--ranker", ranker, "--at", max(self._log.times))
        idle_timeout = _IDLE_TIMEOUTS[ranker] + self._user_count / _USERS_PER_IDLE_SECOND
        with run_python(*self._servers.get_worker_arguments(prefix), *flags) as worker:
            list_records = subscriber.consume(num_messages=1, timeout=FIRST_MESSAGE_TIMEOUT)
            start_time = self._produce_backlog(worker, prefix)
            last_arrival_time = start_time
            while True:
                timeout = idle_timeout if len(list_records) >= self._user_count else _MISSING_LIST_TIMEOUT
                if time.time() >= last_arrival_time + timeout:
                    break
                if new_records := subscriber.consume(num_messages=10_000, timeout=0.01):
                    list_records += new_records
                    last_arrival_time = time.time()
        subscriber.close()
        self._check_output(ranker, prefix, list_records)
        return len(self._records) / (last_arrival_time - start_time)

    def _check_output(self, ranker: str, prefix: str, list_records: list[Message]) -> None:
        """Raise RuntimeError if blend has not trained, or a user's last list in `list_records` is wrong."""
        has_training_examples = ranker == "blend" and self._user_count < len(self._records)
        if has_training_examples and not self._has_weights(prefix):
            raise RuntimeError(f"The worker stored no weights under the prefix {prefix}.")
        last_lists = {}
        for record in list_records:
            message = orjson.loads(record.value() or b"")
            last_lists[message["user_id"]] = [item["item_id"] for item in message["items"]]
        settings = Settings.model_validate({"ranker": ranker})
        if last_lists != compute_expected_lists(self._log, settings, self._servers.redis_url, prefix):
            raise RuntimeError(f"The last lists of {ranker} on {self._log.name} are not the expected ones.")

    def _has_weights(self, prefix: str) -> bool:
        with redis.Redis.from_url(self._servers.redis_url) as client:
            return bool(client.exists(Keys.from_prefix(prefix).weights))

    def _create_topics_with_first_record(self) -> str:
        prefix = self._servers.create_topics()
        self._servers.produce_purchases(prefix, self._records[:1])
        return prefix

    def _produce_backlog(self, process: Process, prefix: str) -> float:
        """Produce the remaining records while `process` is suspended, and return the time when it resumes."""
        process.send_signal(signal.SIGSTOP)
        self._servers.produce_purchases(prefix, self._records[1:])
        process.send_signal(signal.SIGCONT)
        return time.time()
