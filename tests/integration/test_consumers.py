"""What consumers receive from workers: topic messages, notifications and HTTP responses."""

import json
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import jsonschema
import pytest

from tests.support import REPOSITORY_ROOT
from tests.support.cluster import TOPIC_ROLES, Cluster
from tests.support.commands import run_freshrec, wait_until, wait_until_true
from tests.support.http_client import HttpClient
from tests.support.pipeline_harness import FILLER_ITEMS, get_item_ids, make_undated_purchase
from tools.kafka import create_kafka_server
from tools.redis import create_redis_server

pytestmark = pytest.mark.usefixtures("apache_kafka")

FILLER_PURCHASE = make_undated_purchase("other", *FILLER_ITEMS)
INVALID_VALUE = b"bad"


def start_http_worker(cluster):
    """Start a worker that serves HTTP, and return a client of it."""
    worker = cluster.start_worker("--ranker", "paper", "--http", 0)
    return HttpClient.connect_when_ready(worker.log_path)


def wait_for_records(cluster, role, min_count):
    wait_until_true(lambda: len(cluster.read_records(role)) >= min_count)


@contextmanager
def run_example(file_name, *arguments):
    """Run a program in examples/, and yield its `Popen`."""
    command = [sys.executable, REPOSITORY_ROOT / "examples" / file_name, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_push_service():
    """Yield the URL of a mock push service, and a list that receives each (idempotency key, body).

    The first request fails with status 401.
    """
    requests = []

    class PushHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            requests.append((self.headers["Idempotency-Key"], json.loads(body)))
            self.send_response(401 if len(requests) == 1 else 204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), PushHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def check_topic_schemas(cluster):
    """Validate each topic's records against the AsyncAPI document and the topic's JSON Schema."""
    document = json.loads(run_freshrec("schema", "asyncapi", "--prefix", cluster.prefix).stdout)
    for role in TOPIC_ROLES:
        channel = document["channels"][role]
        channel_schema = {
            "anyOf": [message["payload"] for message in channel["messages"].values()],
            "components": document["components"],
        }
        value_schema = json.loads((REPOSITORY_ROOT / "docs/specs" / f"{role}.json").read_text())
        values = [
            record.value() and json.loads(record.value())
            for record in cluster.read_records(role)
            if record.value() != INVALID_VALUE
        ]
        assert channel["address"] == cluster.get_topic_name(role)
        assert values
        for value in values:
            jsonschema.validate(value, channel_schema)
            # Only the AsyncAPI document describes tombstones.
            assert jsonschema.Draft202012Validator(value_schema).is_valid(value) == (value is not None)
        assert not jsonschema.Draft202012Validator(channel_schema).is_valid({})


def check_subscriber_example(cluster):
    expected_lists = {
        user_id: message and get_item_ids(message) for user_id, message in cluster.read_lists().items()
    }
    printed_lists = {}
    with run_example("subscriber.py", cluster.kafka, cluster.get_topic_name("recommendations")) as subscriber:
        while printed_lists != expected_lists:
            message = json.loads(subscriber.stdout.readline())
            printed_lists[message["user_id"]] = message["items"]
    assert printed_lists["erased"] is None
    assert printed_lists["A"][0] == "y"


def check_push_sender_example(cluster):
    notification_id = json.loads(cluster.read_records("notifications")[0].value())["notification_id"]
    with (
        run_push_service() as (url, requests),
        run_example("push_sender.py", url, cluster.kafka, cluster.get_topic_name("notifications")),
    ):

        def check_request_retried():
            assert requests == [(notification_id, {"to": "A", "text": "Mug"})] * 2

        wait_until(check_request_retried)


def test_messages_match_schemas_and_examples(cluster):
    cluster.start_worker()
    cluster.produce([{"item_id": "y", "title": "Mug", "attributes": {"price": 3}}], "items")
    purchases = [make_undated_purchase("erased", "q"), make_undated_purchase("B", "x", "y"), FILLER_PURCHASE]
    cluster.produce([*purchases, INVALID_VALUE], partition=0)
    wait_for_records(cluster, "recommendations", 3)
    cluster.produce([make_undated_purchase("A", "x"), {"type": "erase", "user_id": "erased"}], partition=0)
    wait_for_records(cluster, "notifications", 1)

    check_topic_schemas(cluster)
    check_subscriber_example(cluster)
    check_push_sender_example(cluster)


def test_any_worker_serves_any_user(cluster):
    """A write through one worker is visible in the next read from the other, and on its stream."""
    clients = [start_http_worker(cluster), start_http_worker(cluster)]
    clients[0].fetch_body("/v1/purchases", [make_undated_purchase("a-neighbour", "x", "y"), FILLER_PURCHASE])
    user_ids = [f"u{user}" for user in range(30)]
    with clients[1].open_stream() as messages:
        for index, user_id in enumerate(user_ids):
            write_client = clients[index % 2]
            read_client = clients[1 - index % 2]
            assert write_client.fetch_body("/v1/purchases", make_undated_purchase(user_id, "x"))["applied"]
            assert "x" not in read_client.get_list(user_id)
        unseen_user_ids = set(user_ids)
        while unseen_user_ids:
            unseen_user_ids.discard(next(messages)["user_id"])
    assert len(cluster.read_records("purchases")) == 32

    cluster.produce([INVALID_VALUE])

    def check_rejection_counted():
        metrics = "".join(client.fetch_body("/metrics") for client in clients)
        assert 'freshrec_rejections_total{reason="not_json"} 1' in metrics

    wait_until(check_rejection_counted)


def test_kill_and_rebalance_send_no_second_notification(cluster):
    flags = ("--ranker", "paper", "--session-timeout", 2, "--notify-item-cap", 500)
    user_ids = [f"u{user:03}" for user in range(200)]
    neighbour_ids = [f"crowd{user}" for user in range(10)]
    # Four items of their own make these users less similar to each other than to the neighbours.
    user_purchases = [
        make_undated_purchase(user_id, "x", *(user_id + suffix for suffix in "abcd")) for user_id in user_ids
    ]

    def wait_for_item_in_all_lists(item_id):
        def check_lists():
            lists = cluster.read_lists()
            assert all(user_id in lists and item_id in get_item_ids(lists[user_id]) for user_id in user_ids)

        wait_until(check_lists)

    def check_all_notified():
        notification_ids = defaultdict(set)
        for record in cluster.read_records("notifications"):
            notification_ids[record.key().decode()].add(json.loads(record.value())["notification_id"])
        assert notification_ids.keys() >= set(user_ids)
        return notification_ids

    first_worker = cluster.start_worker(*flags)
    neighbour_purchases = [make_undated_purchase(user_id, "x", "y0") for user_id in neighbour_ids]
    cluster.produce([*neighbour_purchases, FILLER_PURCHASE], partition=0)
    wait_for_records(cluster, "recommendations", 11)
    cluster.produce(user_purchases[:100])
    wait_for_records(cluster, "notifications", 1)
    first_worker.kill()

    for item_id in ("y1", "y2"):
        cluster.start_worker(*flags)
        neighbour_purchases = [make_undated_purchase(user_id, item_id) for user_id in neighbour_ids]
        cluster.produce([*neighbour_purchases, *user_purchases])
        wait_for_item_in_all_lists(item_id)

    wait_until(check_all_notified)
    time.sleep(3)  # A second notification would follow the notifier's send delay.
    assert {len(notification_ids) for notification_ids in check_all_notified().values()} == {1}


def test_reads_continue_during_server_outages(tmp_path):
    """The worker is ready only after it has read the backlog. Redis and then Kafka are killed."""
    kafka = create_kafka_server(tmp_path / "kafka")
    redis = create_redis_server(tmp_path / "redis")
    with (
        kafka as kafka_address,
        redis as redis_url,
        Cluster(kafka_address, redis_url, "outage", tmp_path) as cluster,
    ):
        backlog = [make_undated_purchase(f"u{user}", "filler") for user in range(60_000)]
        backlog += [make_undated_purchase("A", "x"), make_undated_purchase("B", "x", "y")]
        cluster.produce(backlog, partition=0)
        worker = cluster.start_worker("--ranker", "trending", "--http", 0, wait=False)
        client = HttpClient.connect_when_ready(worker.log_path)
        assert client.get_list("A") == ["filler", "y"]

        purchase = make_undated_purchase("A", "y")
        redis.stop(signal.SIGKILL)
        cluster.wait_for_log(worker, "Cannot reach Redis")
        assert client.get_list("A") == ["filler", "y"]
        assert client.send_request("/readyz").status == 200
        assert client.send_request("/v1/purchases", purchase).status == 503
        redis.start()
        cluster.wait_for_log(worker, "Ready", count=2)
        wait_until(lambda: client.fetch_body("/v1/purchases", purchase))
        assert client.get_list("A") == ["filler"]

        kafka.stop(signal.SIGKILL)
        assert client.get_list("A") == ["filler"]
        assert client.send_request("/v1/stream").status == 503
        worker.terminate()
        assert worker.wait(30) == 0
        assert "Traceback" not in worker.log_path.read_text()
