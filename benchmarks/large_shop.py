"""The memory use of a large shop, and its restart time relative to its first ingest."""

import time
from collections.abc import Iterator
from functools import partial

import redis

from benchmarks.logs import PurchaseLog
from benchmarks.results import Result
from benchmarks.servers import HttpServer, Servers, run_http_server, wait_until
from benchmarks.timing import measure_seconds
from store.core.keys import Keys

_RAW_BYTES_PER_PURCHASE = 12  # a user, an item and a time, of 4 bytes each
_SHARD_TAKEOVER_SECONDS = 10  # After this, a restarted worker has acquired its shards and is ranking.
_MEMORY_SAMPLE_COUNT = 20_000


def measure_restart_and_memory(servers: Servers, log: PurchaseLog) -> Iterator[Result]:
    """Ingest `log`, restart the worker, and yield the restart time and the memory of worker and Redis."""
    prefix = servers.create_topics()
    purchase_count = len(log.times)
    user_count = len(set(log.user_ids))
    keys = Keys.from_prefix(prefix)
    client = redis.Redis.from_url(servers.redis_url)
    worker_arguments = [*servers.get_worker_arguments(prefix), "--at", max(log.times)]

    def wait_for_checkpoint() -> None:
        head_position = int(client.hget(keys.meta, "head"))  # type: ignore[arg-type]
        wait_until(lambda: int(client.hget(keys.meta, "trimmed") or 0) >= head_position)

    def get_stored_bytes(*key_names: str) -> int:
        return sum(client.memory_usage(key, samples=_MEMORY_SAMPLE_COUNT) or 0 for key in key_names)

    with run_http_server(*servers.get_worker_arguments(servers.create_topics())) as worker:
        wait_until(worker.is_ready)
        empty_worker_bytes = worker.get_metric("process_resident_memory_bytes")

    servers.produce_purchases(prefix, log.encode_records())
    with run_http_server(*worker_arguments) as worker:
        ingest_seconds = measure_seconds(partial(wait_until, worker.is_ready))
        wait_for_checkpoint()
        wait_until(lambda: bool(client.exists(keys.weights)))  # A shop in production has trained weights.
        bytes_after_ingest = _get_bytes_without_lists(worker) - empty_worker_bytes
        worker.process.terminate()
        worker.process.wait()

    with run_http_server(*worker_arguments) as worker:
        restart_seconds = measure_seconds(partial(wait_until, worker.is_ready))
        time.sleep(_SHARD_TAKEOVER_SECONDS)
        bytes_after_restart = _get_bytes_without_lists(worker) - empty_worker_bytes
        worker_list_bytes = worker.get_metric("freshrec_list_memory_bytes")

    yield Result(
        "Restart to ready, s",
        log.name,
        restart_seconds,
        ingest_seconds,
        "first ingest",
        min_ratio=10,
        is_speedup=True,
    )
    byte_counts = {
        "Worker after ingest": bytes_after_ingest,
        "Worker after restart": bytes_after_restart,
        "Redis": get_stored_bytes(keys.facts, keys.rows, keys.norms, keys.item_ids, keys.item_numbers),
    }
    for name, byte_count in byte_counts.items():
        label = f"{name}, bytes a purchase"
        yield Result(
            label, log.name, byte_count / purchase_count, _RAW_BYTES_PER_PURCHASE, "raw", max_ratio=5
        )
    yield Result(
        "Lists and neighbours, bytes a user: Redis",
        log.name,
        sum(get_stored_bytes(key) / client.hlen(key) for key in (keys.lists, keys.neighbours)),
        worker_list_bytes / user_count,
        "worker",
    )
    client.unlink(*keys)


def _get_bytes_without_lists(worker: HttpServer) -> float:
    resident_bytes = worker.get_metric("process_resident_memory_bytes")
    return resident_bytes - worker.get_metric("freshrec_list_memory_bytes")
