"""The same JSON lines through a topic, HTTP and `send` give the same stored rows."""

import json
from pathlib import Path

from tests.support.commands import run_freshrec, wait_until, write_json_lines
from tests.support.http_client import HttpClient
from tests.support.pipeline_harness import T0

RECORDS = [
    {"item_id": "viewed", "event_type": "view"},
    {"item_id": "unpaid", "status": "failed"},
    {"item_id": "cancelled", "order_id": "A"},
    {"item_id": "cancelled", "order_id": "A", "status": "cancelled"},
    {"item_id": "kept", "quantity": "12"},
    {"item_id": "kept", "quantity": -1},
    {"item_id": "returned"},
    {"item_id": "returned", "quantity": -1},
    {"item_id": "repeated", "order_id": "B"},
    {"item_id": "repeated", "order_id": "B", "status": "refunded"},
]


def make_records(user_id):
    return [record | {"user_id": user_id, "timestamp": T0 + index} for index, record in enumerate(RECORDS)]


def test_routes_store_the_same_rows(cluster):
    worker = cluster.start_worker("--ranker", "pure", "--http", "0")
    client = HttpClient.connect_when_ready(worker.log_path)
    cluster.produce(make_records("Topic@X.test"))
    assert client.fetch_body("/v1/purchases", make_records("Http@X.test"))["filtered"] == 2
    path = write_json_lines(Path("events.jsonl"), make_records("File@X.test"))
    assert "Used 8 of 10 rows" in run_freshrec("send", path, *cluster.flags).stderr

    def check_rows():
        user_states = cluster.inspect_users(["topic@x.test", "http@x.test", "file@x.test"]).values()
        assert [user_state and user_state["ratings"] for user_state in user_states] == [{"kept": 1}] * 3

    wait_until(check_rows)
    assert cluster.get_status()["records"] == {"accepted": 24, "filtered": 2, "rejected": 0}
    flags = ("--json", "--redis", cluster.redis_url, "--prefix", cluster.prefix)
    assert json.loads(run_freshrec("inspect", "FILE@x.test", *flags).stdout)["ratings"] == {"kept": 1}
    output = run_freshrec("recommend", path, "--user", "FILE@x.test", "--ranker", "pure").stdout
    assert json.loads(output)["user_id"] == "file@x.test"
