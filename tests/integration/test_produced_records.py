"""The records that freshrec produces fit their topic's size limit, survive compaction and stay in order."""

import asyncio
import json
from collections import defaultdict
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
from aiokafka.client import AIOKafkaClient
from aiokafka.errors import KafkaConnectionError, KafkaError
from aiokafka.protocol.produce import ProduceRequest

from store.core.store import open_store
from store.tables.lists import OutgoingList
from store.tables.notifications import UserMessage
from streams.common.errors import BrokerError
from streams.common.settings import StreamSettings
from streams.kafka.producer import open_producer
from streams.kafka.sink import KafkaSink
from streams.messages.schemas import MAX_RECORD_BYTES
from tests.support.commands import run_freshrec, wait_until_true, write_json_lines
from tests.support.http_client import HttpClient
from tests.support.pipeline_harness import make_purchase, make_undated_purchase

pytestmark = pytest.mark.usefixtures("apache_kafka")

COMPACTED = {"cleanup.policy": "compact"}
SMALL_LIMIT = {"max.message.bytes": "2000"}
EVENT_HUBS_REQUEST_BYTES = 1_046_528


@pytest.fixture
async def producer(cluster):
    async with open_producer(StreamSettings(kafka=cluster.kafka)) as producer:
        yield producer


@pytest.fixture
def produce_requests(monkeypatch):
    """A list that receives the encoded size of each produce request. The second one loses its response."""
    request_sizes = []
    send_request = AIOKafkaClient.send

    async def record_request(client, node_id, request, **options):
        response = await send_request(client, node_id, request, **options)
        if isinstance(request, ProduceRequest):
            request_sizes.append(len(request.prepare({request.API_KEY: (0, 7)}).encode()))
            if len(request_sizes) == 2:
                raise KafkaConnectionError
        return response

    monkeypatch.setattr(AIOKafkaClient, "send", record_request)
    return request_sizes


def read_values(cluster, role, count):
    wait_until_true(lambda: len(cluster.read_records(role)) >= count)
    return [record.value() for record in cluster.read_records(role)]


def make_events(first_index, count):
    """Return purchases and item changes, `count` of each. Each has its index as its item id or title."""
    indexes = range(first_index, first_index + count)
    user_ids = [f"{'Ann' if index % 2 else 'ann'}{index % 7}@example.com" for index in indexes]
    purchases = list(map(make_undated_purchase, user_ids, map(str, indexes), strict=True))
    return purchases, [{"item_id": f"i{index % 7}", "title": str(index)} for index in indexes]


async def test_requests_fit_broker_limit(cluster, producer, produce_requests):
    """A record of the maximum size is accepted, and a retry neither duplicates nor reorders records."""
    topic = cluster.create_topic("items", 8)
    records = [(b"%d" % index, b"x" * 1400, []) for index in range(4000)]
    await producer.send(topic, [*records, (b"4000", b"x" * MAX_RECORD_BYTES, [])])
    assert max(produce_requests) <= EVENT_HUBS_REQUEST_BYTES
    assert len(read_values(cluster, "items", 4001)) == 4001
    for partition in range(8):
        keys = [
            int(record.key()) for record in cluster.read_records("items") if record.partition() == partition
        ]
        assert keys == sorted(set(keys))


@pytest.mark.parametrize("is_limit_visible", [True, False])
async def test_concurrent_sends_fit_topic_limit(cluster, producer, monkeypatch, is_limit_visible):
    """Without the DescribeConfigs permission, the producer learns the limit from refused batches."""
    if not is_limit_visible:
        fetch_size_limit = AsyncMock(return_value=EVENT_HUBS_REQUEST_BYTES)
        monkeypatch.setattr("streams.kafka.producer_client.ProducerClient.fetch_size_limit", fetch_size_limit)
    topic = cluster.create_topic("items", 1, SMALL_LIMIT)
    values = [(b"%d" % index).ljust(3000 if index == 50 else 100) for index in range(200)]
    records = [(b"key", value, []) for value in values]
    results = await asyncio.gather(producer.send(topic, records[:100]), producer.send(topic, records[100:]))
    assert results == [({0: 99}, [50]), ({0: 199}, [])]
    assert read_values(cluster, "items", 199) == values[:50] + values[51:]


async def test_failed_send_is_logged_and_next_succeeds(cluster, producer, caplog):
    topic = cluster.create_topic("items", 1, {"message.timestamp.before.max.ms": "3600000"})
    await producer.send(topic, [(b"key", b"first", [])])
    with pytest.raises(KafkaError):
        await producer.send(topic, [(b"key", b"refused", [])], timestamp=1)
    assert f"A send to {topic} partition 0 failed: [Error 32] InvalidTimestampError" in caplog.text
    await producer.send(topic, [(b"key", b"second", [])])
    assert read_values(cluster, "items", 2) == [b"first", b"second"]


async def test_oversized_output_is_truncated(cluster, producer):
    for role in ("recommendations", "notifications"):
        cluster.create_topic(role, 1, SMALL_LIMIT)
    item_ids = [f"item-{index}" for index in range(200)]
    message = {"added": item_ids, "items": [{"item_id": item_id} for item_id in item_ids]}
    notification = {"item_id": "x", "title": "x" * 3000, "attributes": {"price": 1}}
    async with open_store(cluster.redis_url, cluster.prefix) as store:
        sink = KafkaSink(producer, store, StreamSettings(prefix=cluster.prefix))
        await sink.publish_lists([OutgoingList("A", 1, json.dumps(message).encode())])
        await sink.send_notifications([UserMessage("A", json.dumps(notification).encode())])
        with pytest.raises(BrokerError, match="too small for a minimal record"):
            await sink.send_notifications([UserMessage("A" * 2000, json.dumps(notification).encode())])

    [published] = map(json.loads, read_values(cluster, "recommendations", 1))
    item_count = len(published["items"])
    assert item_count > 40
    assert published == {"added": item_ids[:item_count], "items": message["items"][:item_count]}
    [sent] = map(json.loads, read_values(cluster, "notifications", 1))
    assert sent == {"item_id": "x", "title": None, "attributes": {}}


def test_http_respects_topic_limit(cluster):
    for role in ("purchases", "rejected"):
        cluster.create_topic(role, 1, SMALL_LIMIT | COMPACTED)
    worker = cluster.start_worker("--ranker", "paper", "--http", 0)
    client = HttpClient.connect_when_ready(worker.log_path)
    client.fetch_body("/v1/purchases", [make_purchase(f"u{user}", "x") for user in range(100)])

    oversized_purchase = make_purchase("B", "x") | {"note": "x" * 3000}
    response = client.send_request("/v1/purchases", [make_purchase("A", "x"), oversized_purchase])
    assert response.status == 413
    assert "indexes [1] exceed max.message.bytes" in response.body["error"]
    assert "send_failed" in worker.log_path.read_text()
    client.fetch_body("/v1/purchases", make_purchase("C", "x"))
    assert len(read_values(cluster, "purchases", 101)) == 101

    cluster.produce([b"x" * 50_000, b"y"], "items")
    rejections = list(map(json.loads, read_values(cluster, "rejected", 2)))
    assert sorted(rejection["length"] for rejection in rejections) == [1, 50_000]
    assert len({record.key() for record in cluster.read_records("rejected")}) == 2


def test_send_reports_records_over_topic_limit(cluster):
    topic = cluster.create_topic("purchases", 1, SMALL_LIMIT)
    purchases = [make_purchase(f"u{user}", "x") for user in range(100)]
    purchases[50] = make_purchase("u50", *map(str, range(1000)))
    path = write_json_lines(Path("purchases.jsonl"), purchases)
    errors = run_freshrec("send", path, *cluster.flags, status=1).stderr
    assert "Used 99 of 100 rows" in errors
    assert f"exceed max.message.bytes of {topic}, and were not sent" in errors
    assert len(read_values(cluster, "purchases", 99)) == 99


def test_events_survive_compaction_in_order(cluster):
    """No key repeats, and each user or item has one partition, across `send` and HTTP requests."""
    for role in ("purchases", "items"):
        cluster.create_topic(role, 4, COMPACTED)
    purchases, item_changes = make_events(0, 50)
    purchases_path = write_json_lines(Path("purchases.jsonl"), purchases)
    items_path = write_json_lines(Path("items.jsonl"), item_changes)
    run_freshrec("send", purchases_path, "--items", items_path, *cluster.flags)
    worker = cluster.start_worker("--ranker", "paper", "--http", 0)
    client = HttpClient.connect_when_ready(worker.log_path)
    for first_index in (50, 75):
        purchases, item_changes = make_events(first_index, 25)
        client.fetch_body("/v1/purchases", purchases)
        client.fetch_body("/v1/items", item_changes)

    for role in ("purchases", "items"):
        read_values(cluster, role, 100)
        records = cluster.read_records(role)
        assert len({record.key() for record in records}) == 100
        assert len({record.partition() for record in records}) > 1
        indexes_by_location = defaultdict(list)
        for record in records:
            event = json.loads(record.value())
            index = int(event.get("title") or event["item_ids"][0])
            indexes_by_location[index % 7, record.partition()].append(index)
        assert sorted(indexes_by_location.values()) == [list(range(first, 100, 7)) for first in range(7)]
