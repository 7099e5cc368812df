"""Operating workers: scaling, changes of settings, upgrades, restores and status reports."""

import json
import signal

import pytest
import redis
from confluent_kafka.admin import NewPartitions

from store.core.keys import Keys
from tests.support.cluster import Cluster
from tests.support.commands import parse_json_lines, run_freshrec, wait_until, wait_until_true
from tests.support.pipeline_harness import T0, make_erasure, make_purchase
from tools.processes import find_free_port
from tools.redis import create_redis_server

pytestmark = pytest.mark.usefixtures("apache_kafka")

USER_IDS = [f"u{user}" for user in range(24)]
NEIGHBOUR_ID = "a-neighbour"  # It sorts before `USER_IDS`, and so wins ties in similarity.
PURCHASES = [*(make_purchase(user_id, "x") for user_id in USER_IDS), make_purchase(NEIGHBOUR_ID, "x", "y")]
EXPECTED_LISTS = {user_id: ["y"] for user_id in USER_IDS} | {NEIGHBOUR_ID: []}
EXTRA_PURCHASE = make_purchase(NEIGHBOUR_ID, "z")
LISTS_AFTER_EXTRA_PURCHASE = {user_id: ["y", "z"] for user_id in USER_IDS} | {NEIGHBOUR_ID: []}


def get_shard_counts(cluster):
    """Return the number of shards that each worker owns, in ascending order."""
    return sorted(worker["shards"] for worker in cluster.get_status()["workers"])


def test_standby_worker_takes_added_partitions(cluster):
    """A later erasure writes a tombstone to the user's old output partition as well as the new one."""
    workers = [cluster.start_worker("--ranker", "paper", "--partitions", 1) for _ in range(2)]
    cluster.produce(PURCHASES)
    cluster.wait_for_lists(EXPECTED_LISTS)
    assert get_shard_counts(cluster) == [0, 256]

    admin_client = cluster.create_admin_client()
    new_partitions = [
        NewPartitions(cluster.get_topic_name(role), 4) for role in ("purchases", "recommendations")
    ]
    for request in admin_client.create_partitions(new_partitions).values():
        request.result()
    cluster.produce([EXTRA_PURCHASE], partition=3)
    for worker in workers:
        cluster.wait_for_log(worker, "2 of the 4 partitions")
    cluster.reset_consumers()
    cluster.wait_for_lists(LISTS_AFTER_EXTRA_PURCHASE)
    assert get_shard_counts(cluster) == [128, 128]

    workers[0].terminate()
    cluster.produce([make_erasure(user_id, T0) for user_id in USER_IDS])

    def check_tombstones():
        records = cluster.read_records("recommendations")
        last_values = {(record.key(), record.partition()): record.value() for record in records}
        assert {key.decode() for (key, _), value in last_values.items() if value} == {NEIGHBOUR_ID}
        assert len(last_values) > len(EXPECTED_LISTS)

    wait_until(check_tombstones)


def test_new_settings_reach_all_workers(cluster, tmp_path):
    """They remain in force after the worker that brought them has left and Redis has lost its data."""
    port = find_free_port()
    rating_table = "[[1, 1, 1], [1, 1, 1], [1, 1, 7]]"

    def check_new_ratings():
        user_states = cluster.inspect_users(USER_IDS).values()
        assert [user_state and user_state["ratings"] for user_state in user_states] == [{"x": 7}] * len(
            USER_IDS
        )

    with create_redis_server(tmp_path / "first", port) as redis_url:
        cluster.redis_url = redis_url
        old_worker = cluster.start_worker("--ranker", "paper")
        cluster.produce([*PURCHASES, EXTRA_PURCHASE])
        cluster.wait_for_lists(LISTS_AFTER_EXTRA_PURCHASE)
        new_worker = cluster.start_worker("--ranker", "paper", "--top", 1, "--table", rating_table)
        cluster.wait_for_log(old_worker, "Adopted new settings")
        cluster.wait_for_lists(EXPECTED_LISTS)
        wait_until(check_new_ratings)
        new_worker.terminate()
        assert new_worker.wait(30) == 0
    with create_redis_server(tmp_path / "empty", port):
        cluster.wait_for_log(old_worker, "Loaded", count=2)
        wait_until(check_new_ratings)
        assert cluster.get_status()["settings"]["top"] == 1


def test_worker_exits_on_newer_store_format(cluster):
    worker = cluster.start_worker("--ranker", "paper")
    with redis.from_url(cluster.redis_url) as client:
        client.hset(Keys.from_prefix(cluster.prefix).meta, "format", 3)
    assert worker.wait(30) == 1
    assert "has format 3, and this freshrec reads 2. Upgrade" in worker.log_path.read_text()


def test_worker_reloads_after_log_is_trimmed(cluster):
    flags = ("--ranker", "paper", "--session-timeout", 2)
    paused_worker = cluster.start_worker(*flags)
    other_worker = cluster.start_worker(*flags)
    paused_worker.send_signal(signal.SIGSTOP)
    keys = Keys.from_prefix(cluster.prefix)
    with redis.from_url(cluster.redis_url) as client:
        # Two batches, because the paused worker's outstanding blocking read may receive the first.
        for events in (PURCHASES[:10], PURCHASES[10:]):
            cluster.produce(events)
            wait_until_true(lambda: cluster.get_status()["lag"] == 0)
        cluster.wait_for_lists(EXPECTED_LISTS)
        client.delete(keys.readers)  # This simulates the expiry of its reader entry.
        head_position = int(client.hget(keys.meta, "head"))
        wait_until_true(lambda: int(client.hget(keys.meta, "trimmed")) >= head_position)

    paused_worker.send_signal(signal.SIGCONT)
    cluster.wait_for_log(paused_worker, "fell_behind")
    other_worker.terminate()
    cluster.produce([EXTRA_PURCHASE])
    cluster.wait_for_lists(LISTS_AFTER_EXTRA_PURCHASE)


def test_unrecoverable_records_are_reported(cluster, tmp_path):
    """Redis is empty and Kafka has deleted them. They appear in `status`, the rejected topic and the log."""
    port = find_free_port()
    with create_redis_server(tmp_path / "first", port) as redis_url:
        cluster.redis_url = redis_url
        worker = cluster.start_worker("--ranker", "paper")
        cluster.produce(PURCHASES, partition=0)
        cluster.wait_for_lists(EXPECTED_LISTS)
        worker.terminate()
        assert worker.wait(30) == 0
    cluster.delete_records("purchases", partition=0, before_offset=5)
    with create_redis_server(tmp_path / "empty", port):
        worker = cluster.start_worker("--ranker", "paper")
        wait_until_true(lambda: cluster.get_status()["missing"])
        status_output = run_freshrec("status", "--redis", cluster.redis_url, *cluster.flags).stdout

    assert f"offsets 0 to 4 of {cluster.get_topic_name('purchases')}:0 are lost" in status_output
    assert "offsets 0 to 4" in json.loads(cluster.read_records("rejected")[0].value())["reason"]
    log_records = parse_json_lines(worker.log_path.read_text())
    missing_record = next(record for record in log_records if record["event"] == "missing")
    assert missing_record["level"] == "error"
    assert missing_record["partition"] == 0


@pytest.mark.parametrize("is_paused", [False, True])
def test_running_worker_rereads_recreated_topic(cluster, is_paused):
    worker = cluster.start_worker("--ranker", "paper", "--partitions", 2)
    cluster.produce(PURCHASES[-3:], partition=0)
    wait_until_true(lambda: len(cluster.read_lists()) == 3)
    if is_paused:
        worker.send_signal(signal.SIGSTOP)
    cluster.delete_topic("purchases")
    cluster.produce(PURCHASES[:-3], partition=0)
    worker.send_signal(signal.SIGCONT)
    cluster.wait_for_lists(EXPECTED_LISTS)


def test_restore_ignores_offsets_of_other_topic(cluster, tmp_path):
    """No record of the current topic is skipped, and only given settings replace restored ones."""
    with Cluster(cluster.kafka, cluster.redis_url, f"{cluster.prefix}-old", tmp_path / "old") as old_cluster:
        cluster.start_worker("--ranker", "paper")
        cluster.produce(PURCHASES[:-3], partition=0)
        old_cluster.start_worker("--ranker", "trending", "--voters", 7)
        old_cluster.produce(PURCHASES[-3:], partition=0)
        wait_until_true(lambda: len(old_cluster.read_lists()) == 3)

    # Make the old store look as if its topic had the same name as the current one.
    old_keys = Keys.from_prefix(old_cluster.prefix)
    with redis.from_url(cluster.redis_url) as client:
        for key in (old_keys.offsets, old_keys.topic_marks):
            value = client.hget(key, f"{old_cluster.get_topic_name('purchases')}:0")
            client.hset(key, f"{cluster.get_topic_name('purchases')}:0", value)

    redis_flags = ("--redis", cluster.redis_url)
    export_output = run_freshrec("export", *redis_flags, "--prefix", old_cluster.prefix).stdout
    run_freshrec("restore", "--replace", *redis_flags, "--prefix", cluster.prefix, input=export_output)
    cluster.wait_for_lists(EXPECTED_LISTS)
    status = cluster.get_status()
    assert status["sizes"]["users"] == len(EXPECTED_LISTS)
    assert status["settings"]["ranker"] == "paper"
    assert status["settings"]["voters"] == 7


def test_status_reports_lag_owners_and_sizes(cluster):
    """SIGTERM drains the worker, so no list is left pending."""
    worker = cluster.start_worker("--ranker", "paper")
    cluster.produce([*PURCHASES, b"bad"])
    cluster.wait_for_lists(EXPECTED_LISTS)
    assert get_shard_counts(cluster) == [256]
    worker.terminate()
    assert worker.wait(30) == 0

    cluster.produce(PURCHASES[:3])
    status = cluster.get_status()
    assert status["lag"] == 3
    assert status["workers"] == []
    assert status["records"] == {"accepted": 25, "filtered": 0, "rejected": 1}
    assert status["sizes"]["users"] == 25
    assert status["sizes"]["pending"] == 0
    assert status["clock"].startswith("2023-11-14T22:1")
    assert status["problems"] == ["256 shards have no running owner."]

    cluster.flags += ["--items-topic", "typo"]
    assert "Kafka has no topic typo." in cluster.get_status()["problems"]
    log_events = [record["event"] for record in parse_json_lines(worker.log_path.read_text())]
    assert log_events == ["loaded", "ready", "stopped"]
