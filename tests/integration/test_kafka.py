"""Workers that read from Kafka and publish to it: results, topic layout, and recovery from failures."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import redis
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.admin import ConfigResource

from benchmarks.expected import compute_expected_lists
from benchmarks.logs import generate_log, read_log
from recommender import Settings
from store.core.keys import Keys
from tests.support import REPOSITORY_ROOT
from tests.support.commands import (
    PURCHASES_HEADER,
    collect_lists,
    parse_json_lines,
    run_freshrec,
    wait_until,
    wait_until_true,
    write_csv,
)
from tests.support.pipeline_harness import T0, get_item_ids, make_erasure, make_purchase
from tests.support.reference import Reference
from tools.processes import find_free_port
from tools.redis import create_redis_server

# docs/development.md describes TEST_LOGS.
REAL_LOG_PATHS = [Path(path).resolve() for path in os.environ.get("TEST_LOGS", "").split(os.pathsep) if path]
PURCHASES = [make_purchase("A", "x"), make_purchase("B", "x", "y")]
EXPECTED_LISTS = {"A": ["y"], "B": []}

parametrize_log_path = pytest.mark.parametrize(
    "log_path", [None, *REAL_LOG_PATHS], ids=lambda path: path.name if path else "generated"
)


class LogCase:
    """The events of a purchase `log`, and the results that `recommend` and the reference compute from it."""

    def __init__(self, log):
        rows = list(zip(log.user_ids, log.item_ids, log.times, strict=True))
        end_time = max(log.times)
        self.events = [
            {"user_id": user_id, "item_id": item_id, "timestamp": timestamp}
            for user_id, item_id, timestamp in rows
        ]
        self.flags = ["--ranker", "paper", "--at", end_time]
        messages = collect_lists("recommend", write_csv(Path("log.csv"), PURCHASES_HEADER, rows), *self.flags)
        self._lists = {user_id: get_item_ids(message) for user_id, message in messages.items()}
        self._reference = Reference(Settings(ranker="paper"), rows, {}, end_time)

    def wait_for_results(self, cluster):
        """Wait until `cluster` has published the expected lists, and stored the expected state."""
        cluster.wait_for_lists(self._lists)
        reference = self._reference
        neighbour_ids = {user_id: list(reference.find_neighbours(user_id)) for user_id in self._lists}

        def check_store():
            published = cluster.read_lists()
            for user_id, user_state in cluster.inspect_users(self._lists).items():
                assert user_state["ratings"] == reference.get_ratings(user_id)
                assert user_state["norm"] == pytest.approx(reference.compute_norm(user_id))
                assert [neighbour["user_id"] for neighbour in user_state["neighbours"]] == neighbour_ids[
                    user_id
                ]
                assert user_state["list"] == published[user_id]
                assert (
                    get_item_ids(user_state["list"]) == self._lists[user_id] == reference.build_list(user_id)
                )

        wait_until(check_store)


def ingest_purchases_and_stop(cluster):
    worker = cluster.start_worker("--ranker", "paper")
    cluster.produce(PURCHASES, partition=0)
    cluster.wait_for_lists(EXPECTED_LISTS)
    worker.terminate()
    worker.wait(30)


def count_ingested_records(cluster):
    """Return the sum of the stored offsets of all partitions."""
    with redis.from_url(cluster.redis_url) as client:
        return sum(map(int, client.hvals(Keys.from_prefix(cluster.prefix).offsets)))


@parametrize_log_path
def test_unkeyed_log_matches_recommend(cluster, log_path):
    case = LogCase(read_log(log_path) if log_path else generate_log(20_000))
    cluster.start_worker(*case.flags)
    cluster.produce(case.events)
    case.wait_for_results(cluster)
    assert count_ingested_records(cluster) == len(case.events)


@pytest.mark.usefixtures("apache_kafka")
@parametrize_log_path
def test_sigkill_during_ingest_loses_nothing(cluster, log_path):
    case = LogCase(read_log(log_path) if log_path else generate_log(80_000, seed=1))
    split_index = len(case.events) // 3
    worker = cluster.start_worker(*case.flags)
    cluster.produce(case.events[:split_index])
    wait_until_true(cluster.read_lists)

    # Build a backlog, and kill the worker as soon as it has ingested part of it.
    worker.send_signal(signal.SIGSTOP)
    cluster.produce(case.events[split_index:])
    count_when_paused = count_ingested_records(cluster)
    worker.send_signal(signal.SIGCONT)
    while count_ingested_records(cluster) == count_when_paused:
        pass
    worker.kill()
    worker.wait()
    assert 0 < count_ingested_records(cluster) < len(case.events)

    cluster.start_worker(*case.flags)
    case.wait_for_results(cluster)
    assert count_ingested_records(cluster) == len(case.events)


@pytest.mark.usefixtures("apache_kafka")
def test_workers_join_and_leave_without_loss(cluster):
    log = generate_log(15_000, seed=2)
    # With times on the hour, no rating crosses a boundary while the stream time follows the wall clock.
    case = LogCase(log._replace(times=[timestamp - timestamp % 3600 for timestamp in log.times]))
    first_worker = cluster.start_worker("--ranker", "paper")
    cluster.produce(case.events[:5000])
    second_worker = cluster.start_worker("--ranker", "paper")
    assert "4 of the 8 partitions" in second_worker.log_path.read_text()
    cluster.produce(case.events[5000:10_000])
    first_worker.terminate()
    cluster.produce(case.events[10_000:])
    assert first_worker.wait(30) == 0
    case.wait_for_results(cluster)
    assert "Traceback" not in first_worker.log_path.read_text()
    assert "Traceback" not in second_worker.log_path.read_text()


def test_invalid_records_go_to_rejected_topic(cluster):
    """The valid records before and after them are processed."""
    oversized_value = json.dumps(make_purchase("A", "z") | {"note": "x" * 5_000_000}).encode()
    cases = [
        (b'{"user_id": "A", "item', "not_json", "truncated"),
        (b'{"user_id": ["A"], "item_id": "z"}', "bad_field", "got `array` - at `$.user_id`"),
        (b'{"item_id": "z"}', "bad_field", "missing required field `user_id`"),
        (None, "no_value", "tombstone"),
        (oversized_value, "over_limit", "larger than the limit"),
    ]
    events = [PURCHASES[0], *(value for value, _, _ in cases), PURCHASES[1]]
    cluster.start_worker()
    options = {"message.max.bytes": 6_000_000, "compression.type": "zstd"}  # The broker's limit is 1 MB.
    cluster.produce(events, options=options, partition=0, key="any")
    cluster.wait_for_lists(EXPECTED_LISTS)

    rejections = parse_json_lines(run_freshrec("tail", "rejected", "--no-follow", *cluster.flags).stdout)
    # The mock cluster's topic has several partitions, so its records are not in order.
    rejections.sort(key=lambda rejection: rejection["offset"])
    for offset, (rejection, case) in enumerate(zip(rejections, cases, strict=True), 1):
        value, expected_code, expected_reason = case
        assert expected_reason in rejection.pop("reason")
        assert rejection == {
            "code": expected_code,
            "topic": cluster.get_topic_name("purchases"),
            "partition": 0,
            "offset": offset,
            "length": len(value or b""),
            "value": value and value[:65_536].decode(),
        }


@pytest.mark.usefixtures("apache_kafka")
def test_topic_layout_matches_documentation(cluster):
    """This covers tombstone headers, partitioning, topic configuration and the group's committed offsets."""
    user_ids = [f"üser-{user}" for user in range(30)]
    purchases = [make_purchase(user_id, "x") for user_id in user_ids]
    cluster.start_worker()
    cluster.produce([*purchases, make_erasure(user_ids[0], T0)], partition=0)
    cluster.wait_for_lists({user_id: [] for user_id in user_ids} | {user_ids[0]: None})
    records = cluster.read_records("recommendations")
    tombstone = next(record for record in records if record.value() is None)
    assert int(dict(tombstone.headers())["version"]) > 0

    # Lists are partitioned as Java's default partitioner would partition their keys.
    expected_partitions = {}

    def record_partition(_error, record):
        expected_partitions[record.key()] = record.partition()

    producer = cluster.create_producer({"partitioner": "murmur2"})
    for user_id in user_ids:
        producer.produce(cluster.get_topic_name("purchases"), key=user_id, on_delivery=record_partition)
    producer.flush()
    assert {record.key(): record.partition() for record in records} == expected_partitions

    admin_client = cluster.create_admin_client()
    for role, name, expected_value in [
        ("recommendations", "cleanup.policy", "compact"),
        ("rejected", "retention.ms", "604800000"),
    ]:
        (request,) = admin_client.describe_configs(
            [ConfigResource("topic", cluster.get_topic_name(role))]
        ).values()
        assert request.result()[name].value == expected_value

    # Committed offsets make the lag visible to Kafka's own tools.
    consumer = Consumer({"bootstrap.servers": cluster.kafka, "group.id": cluster.prefix})

    def check_committed_offset():
        (committed,) = consumer.committed([TopicPartition(cluster.get_topic_name("purchases"), 0)], 10)
        assert committed.offset >= 31

    wait_until(check_committed_offset)
    consumer.close()


@pytest.mark.usefixtures("apache_kafka")
def test_worker_reads_compressed_and_committed_records(cluster):
    """It does not read the records of an aborted transaction."""
    cluster.start_worker("--ranker", "paper")
    producer = cluster.create_producer({"transactional.id": cluster.prefix})
    producer.init_transactions(30)
    for item_id, end_transaction in [
        ("aborted", producer.abort_transaction),
        ("committed", producer.commit_transaction),
    ]:
        producer.begin_transaction()
        producer.produce(
            cluster.get_topic_name("purchases"), json.dumps(make_purchase("B", item_id)), partition=0
        )
        producer.flush()
        end_transaction(30)
    for codec in ("gzip", "lz4", "snappy", "zstd"):
        cluster.produce([make_purchase("B", codec)] * 50, options={"compression.type": codec}, partition=0)
    cluster.produce([make_purchase("A", "x")])
    cluster.wait_for_lists({"A": ["committed", "gzip", "lz4", "snappy", "zstd"], "B": ["x"]})


@pytest.mark.usefixtures("apache_kafka")
def test_worker_rebuilds_empty_redis_from_kafka(cluster, tmp_path):
    port = find_free_port()
    with create_redis_server(tmp_path / "first", port) as redis_url:
        cluster.redis_url = redis_url
        worker = cluster.start_worker("--ranker", "paper")
        cluster.produce(PURCHASES)
        cluster.wait_for_lists(EXPECTED_LISTS)
        version_before = cluster.read_lists()["A"]["version"]
    cluster.wait_for_log(worker, "Cannot reach Redis")
    cluster.produce([make_purchase("B", "z")])
    with create_redis_server(tmp_path / "empty", port):
        cluster.wait_for_lists({"A": ["y", "z"], "B": []})
        assert cluster.read_lists()["A"]["version"] > version_before


def test_readme_subscriber_prints_lists(cluster):
    program = (REPOSITORY_ROOT / "README.md").read_text().split("```python")[1].partition("```")[0]
    program = program.replace("localhost:9092", cluster.kafka).replace("freshrec.", f"{cluster.prefix}.")
    cluster.start_worker()
    cluster.produce(PURCHASES, partition=0)
    cluster.wait_for_lists(EXPECTED_LISTS)
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True) as subscriber:
        try:
            assert "A ['y']\n" in subscriber.stdout
        finally:
            subscriber.kill()


@pytest.mark.usefixtures("apache_kafka")
def test_deleted_unread_records_are_reported(cluster):
    ingest_purchases_and_stop(cluster)
    cluster.produce([make_purchase("B", "expired"), make_purchase("B", "z")], partition=0)
    cluster.delete_records("purchases", partition=0, before_offset=3)
    worker = cluster.start_worker("--ranker", "paper")
    cluster.wait_for_log(worker, "Kafka no longer has offsets 2 to 2")
    cluster.wait_for_lists({"A": ["y", "z"], "B": []})


@pytest.mark.usefixtures("apache_kafka")
def test_restarted_worker_rereads_recreated_topic(cluster):
    ingest_purchases_and_stop(cluster)
    cluster.delete_topic("purchases")
    cluster.produce([make_purchase("B", item_id) for item_id in "cde"], partition=0)
    worker = cluster.start_worker("--ranker", "paper")
    cluster.wait_for_log(worker, "may have been recreated")
    cluster.wait_for_lists({"A": ["c", "d", "e", "y"], "B": []})


@pytest.mark.usefixtures("apache_kafka")
def test_redis_rollback_republishes_lists(cluster, tmp_path):
    """The final list equals the one in the snapshot, but subscribers have since received another."""
    port = find_free_port()
    with create_redis_server(tmp_path / "current", port) as redis_url:
        cluster.redis_url = redis_url
        cluster.start_worker()
        cluster.produce(PURCHASES)
        cluster.wait_for_lists(EXPECTED_LISTS)
        time.sleep(0.2)  # A list that is still pending in the snapshot would be resent for that reason alone.
        shutil.copytree(tmp_path / "current", tmp_path / "snapshot")
        cluster.produce([{"item_id": "y", "available": False, "timestamp": T0}], "items")
        cluster.wait_for_lists({"A": [], "B": []})
    cluster.produce([{"item_id": "y", "available": True, "timestamp": T0 + 1}], "items")
    with create_redis_server(tmp_path / "snapshot", port):
        cluster.wait_for_lists(EXPECTED_LISTS)


@pytest.mark.usefixtures("apache_kafka")
def test_blend_workers_converge_on_stored_weights(cluster):
    log = generate_log(12_000, seed=3)
    for _ in range(2):
        cluster.start_worker("--at", max(log.times))
    rows = zip(log.user_ids, log.item_ids, log.times, strict=True)
    cluster.produce(make_purchase(user_id, item_id, at=timestamp) for user_id, item_id, timestamp in rows)
    untrained_lists = compute_expected_lists(log, Settings(), cluster.redis_url, "no-such-store")

    def check_lists():
        lists = {user_id: get_item_ids(message) for user_id, message in cluster.read_lists().items()}
        assert lists == compute_expected_lists(log, Settings(), cluster.redis_url, cluster.prefix)
        assert lists != untrained_lists

    wait_until(check_lists)


def test_health_reflects_worker_state(cluster):
    arguments = ("health", "--redis", cluster.redis_url, "--prefix", cluster.prefix)
    worker = cluster.start_worker()
    run_freshrec(*arguments)
    worker.terminate()
    assert worker.wait(30) == 0
    assert "No worker" in run_freshrec(*arguments, status=1).stderr
