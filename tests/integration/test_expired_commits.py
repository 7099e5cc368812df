"""A worker reports exactly the records that Kafka deleted unread, with or without the group's commits."""

import asyncio
import json

import pytest
import redis
from aiokafka.admin import AIOKafkaAdminClient
from confluent_kafka.admin import NewPartitions

from store.core.keys import Keys
from streams.kafka.topics import format_partition_name
from tests.support.commands import wait_until_true
from tests.support.pipeline_harness import make_purchase

pytestmark = pytest.mark.usefixtures("apache_kafka")

FLAGS = ("--ranker", "paper", "--partitions", 4)


def produce_purchases(cluster, partition, offsets):
    """Produce one purchase for each of `offsets`, by a user whose id is PARTITION-OFFSET."""
    purchases = [make_purchase(f"{partition}-{offset}", "x") for offset in offsets]
    cluster.produce(purchases, partition=partition)


def run_worker_until(cluster, end_offsets):
    """Run a worker until it has read each partition to its value in `end_offsets`, and return its log."""
    worker = cluster.start_worker(*FLAGS)
    keys = Keys.from_prefix(cluster.prefix)
    names = [f"{cluster.get_topic_name('purchases')}:{partition}" for partition in range(len(end_offsets))]
    with redis.from_url(cluster.redis_url) as client:
        expected_offsets = [b"%d" % offset for offset in end_offsets]
        wait_until_true(lambda: client.hmget(keys.offsets, names) == expected_offsets)
        wait_until_true(lambda: not client.exists(keys.lagging))
    worker.terminate()
    assert worker.wait(30) == 0
    return worker.log_path.read_text()


def get_missing_ranges(cluster):
    """Return the store's `missing` entries as PARTITION:FIRST:LAST."""
    with redis.from_url(cluster.redis_url) as client:
        fields = client.hkeys(Keys.from_prefix(cluster.prefix).missing)
    return sorted(field.decode().partition(":")[2] for field in fields)


def count_accepted_records(cluster):
    with redis.from_url(cluster.redis_url) as client:
        return int(client.hget(Keys.from_prefix(cluster.prefix).meta, "accepted"))


def store_commit_tokens(cluster):
    """Replace the stored topic ids with the tokens in the group's commits, as release 0.1.0 stored them."""

    async def fetch_commits():
        admin_client = AIOKafkaAdminClient(bootstrap_servers=cluster.kafka)
        await admin_client.start()
        try:
            return await admin_client.list_consumer_group_offsets(cluster.prefix)
        finally:
            await admin_client.close()

    commits = asyncio.run(fetch_commits())
    tokens = {format_partition_name(*partition): commit.metadata for partition, commit in commits.items()}
    with redis.from_url(cluster.redis_url) as client:
        client.hset(Keys.from_prefix(cluster.prefix).topic_marks, mapping=tokens)


@pytest.mark.parametrize(
    ("is_old_store", "has_expired"), [(False, True), (True, True), (True, False)], ids=str
)
def test_only_unread_deleted_records_are_missing(cluster, is_old_store, has_expired):
    cluster.create_topic("purchases", 4)
    for partition in (0, 1, 3):
        produce_purchases(cluster, partition, range(4))
    cluster.delete_records("purchases", partition=3, before_offset=2)  # before the first read
    run_worker_until(cluster, [4, 4, 0, 4])
    if is_old_store:
        store_commit_tokens(cluster)
    if has_expired:
        cluster.delete_group()

    admin_client = cluster.create_admin_client()
    new_partitions = NewPartitions(cluster.get_topic_name("purchases"), 5)
    admin_client.create_partitions([new_partitions])[new_partitions.topic].result()
    for partition, offsets, start_offset in [
        (0, range(4, 8), 6),  # unread records are deleted
        (1, range(4, 8), 3),  # only read records are deleted
        (2, range(3), 3),  # the partition was empty
        (4, range(3), 1),  # the partition is new
    ]:
        produce_purchases(cluster, partition, offsets)
        cluster.delete_records("purchases", partition=partition, before_offset=start_offset)
    log = run_worker_until(cluster, [8, 8, 3, 4, 3])

    assert get_missing_ranges(cluster) == ["0:4:5", "2:0:2", "4:0:0"]
    rejections = [json.loads(record.value()) for record in cluster.read_records("rejected")]
    assert {(rejection["partition"], rejection["offset"]) for rejection in rejections} == {
        (0, 4),
        (2, 0),
        (4, 0),
    }
    # Only a store that has lost its token reads records again: 1 in partition 1, and 2 in partition 3.
    is_unidentified = is_old_store and has_expired
    assert count_accepted_records(cluster) == 18 + (3 if is_unidentified else 0)
    assert ("may have been recreated" in log) == is_unidentified


def test_deleted_records_of_recreated_topic_are_missing(cluster):
    cluster.create_topic("purchases", 1)
    produce_purchases(cluster, 0, range(4))
    run_worker_until(cluster, [4])
    cluster.delete_topic("purchases")
    cluster.create_topic("purchases", 1)
    produce_purchases(cluster, 0, range(6))
    cluster.delete_records("purchases", partition=0, before_offset=2)
    run_worker_until(cluster, [6])
    assert get_missing_ranges(cluster) == ["0:0:1"]
    assert count_accepted_records(cluster) == 8
