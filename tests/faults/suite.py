"""One seeded run of the fault suite: start the workers and the load, inject faults, and check the outcome."""

import random
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tests.faults.checks import check_outcome
from tests.faults.generator import PRIVATE_ITEM_PREFIX
from tests.faults.injector import FaultInjector
from tests.faults.load import LoadGenerator
from tests.faults.subscriber import Subscriber
from tests.support.cluster import Cluster
from tools.kafka import create_kafka_server
from tools.processes import Server
from tools.redis import create_redis_server

COMMON_FAULTS = [
    FaultInjector.kill_worker,
    FaultInjector.terminate_worker,
    FaultInjector.pause_worker,
    FaultInjector.kill_redis,
    FaultInjector.roll_back_redis,
    FaultInjector.restart_kafka,
]
ALL_FAULTS = [
    *COMMON_FAULTS,
    FaultInjector.pause_worker_until_log_trimmed,
    FaultInjector.empty_redis,
    FaultInjector.kill_worker_and_restart_kafka,
    FaultInjector.pause_worker_and_roll_back_redis,
    FaultInjector.expire_commits,
]
# The load's undated records have old record times, for which the broker must not delete them.
_BROKER_PROPERTIES = "log.retention.ms=-1\n"


class Servers(NamedTuple):
    """A broker and a Redis server, which faults restart. `redis_directory` holds Redis's files."""

    kafka: Server
    redis: Server
    redis_directory: Path


@contextmanager
def start_servers(directory):
    """Yield `Servers` that listen on free loopback ports, and have their data under `directory`."""
    redis_directory = directory / "redis"
    kafka = create_kafka_server(directory / "kafka", properties=_BROKER_PROPERTIES)
    with kafka:
        redis = create_redis_server(redis_directory)
        with redis:
            yield Servers(kafka, redis, redis_directory)


def plan_faults(fault_count, seed):
    """Return `fault_count` faults in shuffled rounds. The first round has each of ALL_FAULTS once."""
    rng = random.Random(seed)
    faults = rng.sample(ALL_FAULTS, len(ALL_FAULTS))
    while faults.index(FaultInjector.empty_redis) > faults.index(FaultInjector.expire_commits):
        rng.shuffle(faults)
    later_round = COMMON_FAULTS + ALL_FAULTS
    while len(faults) < fault_count:
        faults += rng.sample(later_round, len(later_round))
    del faults[fault_count:]

    # An empty Redis needs whole topics, so they are trimmed only once, after the last such fault.
    for index in reversed(range(fault_count)):
        if faults[index] in (FaultInjector.empty_redis, FaultInjector.expire_commits):
            faults[index] = FaultInjector.expire_commits_and_trim_topics
            break
    return faults


def run_suite(servers, work_directory, faults, *, ranker, seed, session_timeout, on_progress=None):
    """Inject `faults` in order into a new cluster on `servers`, and return the report's lines.

    `ranker` and `session_timeout`, in seconds, are the workers' settings. `on_progress` receives the number
    and the name of each fault as it starts.
    """
    rng = random.Random(seed)
    addresses = (servers.kafka.address, servers.redis.address)
    with Cluster(*addresses, f"faults-{ranker}", work_directory, show_logs=False) as cluster:
        injector = FaultInjector(cluster, servers, ranker, seed, session_timeout)
        with Subscriber(cluster) as subscriber:
            with LoadGenerator(cluster, seed) as load:
                injector.attach_clients(load, subscriber)
                for fault_number, inject_fault in enumerate(faults, 1):
                    time.sleep(rng.uniform(0, 1.5))
                    if on_progress:
                        on_progress(fault_number, inject_fault.__name__)
                    inject_fault(injector)
            user_count = check_outcome(cluster, load, subscriber, ranker, work_directory)
    log_paths = work_directory.glob("worker-*.log")
    assert [path.name for path in log_paths if "Traceback" in path.read_text()] == []
    return _format_report(len(faults), injector, load, subscriber, user_count)


def _format_report(fault_count, injector, load, subscriber, user_count):
    """Return a summary line, and then the lines of a Markdown table of recovery times."""
    private_count = sum(item_id.startswith(PRIVATE_ITEM_PREFIX) for item_id in subscriber.listed_item_ids)
    summary = (
        f"{fault_count} faults, "
        f"{load.sent_count:,} records ({len(load.invalid_record_locations):,} rejected), "
        f"{user_count:,} users, "
        f"{subscriber.received_count:,} messages ({subscriber.superseded_count:,} superseded), "
        f"{private_count:,} items listed until their only buyer was erased. "
        "All checks hold."
    )
    lines = [summary, "| Fault | Count | Median, s | Longest, s |", "| --- | --- | --- | --- |"]
    for fault_name, times in sorted(injector.recovery_times.items()):
        lines.append(f"| {fault_name} | {len(times)} | {median(times):.1f} | {max(times):.1f} |")
    return lines
