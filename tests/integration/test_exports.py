"""A shop's export files through every command, and its own order topic through a worker."""

import json
import random
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.support.cluster import Cluster
from tests.support.commands import (
    PURCHASES_HEADER,
    collect_lists,
    run_freshrec,
    wait_until,
    write_csv,
    write_json_lines,
)
from tests.support.generated_shops import generate_clustered_purchases
from tests.support.orders import MAPPING_FLAGS, make_order
from tests.support.pipeline_harness import DAY, T0, get_item_ids, make_purchase


def collect_paper_lists(*arguments, **options):
    """Run freshrec with the `paper` ranker, and return the item ids that it recommends, by user id."""
    messages = collect_lists(*arguments, "--ranker", "paper", **options)
    return {user_id: get_item_ids(message) for user_id, message in messages.items()}


def write_exports(rows):
    """Write `rows` to two shuffled exports, with 50 guest rows and some returned items. Return the paths."""
    returned_rows = [
        (user_id, f"returned-{item_id}", time) for user_id, item_id, time in rows[::9] if time < T0 + 70 * DAY
    ]
    order_lines = [(user_id, item_id, time, 2) for user_id, item_id, time in rows + returned_rows]
    order_lines += [("", item_id, time, 1) for _, item_id, time in rows[:50]]
    order_lines += [(user_id, item_id, time + DAY, -2) for user_id, item_id, time in returned_rows]
    random.Random(0).shuffle(order_lines)
    export_rows = [
        (f"{datetime.fromtimestamp(time, UTC):%d.%m.%Y %X}", user_id, item_id, quantity)
        for user_id, item_id, time, quantity in order_lines
    ]
    header = "InvoiceDate,CustomerID,StockCode,Quantity"
    return [write_csv(Path(f"{index}.csv"), header, export_rows[index::2]) for index in (0, 1)]


def test_commands_read_exports_like_clean_file(cluster):
    rows = sorted(set(generate_clustered_purchases(baskets=400, users=80)))
    export_files = write_exports(rows)
    expected_lists = collect_paper_lists("recommend", write_csv(Path("clean.csv"), PURCHASES_HEADER, rows))

    assert collect_paper_lists("recommend", *export_files) == expected_lists
    assert collect_paper_lists("run", *export_files) == expected_lists
    first_file, second_file = export_files
    assert collect_paper_lists("recommend", "-", second_file, input=first_file.read_text()) == expected_lists
    evaluation = json.loads(run_freshrec("evaluate", *export_files, "--json", "--protocol", "split").stdout)
    assert evaluation["lists"] > 20

    summary = run_freshrec("send", *export_files, "--dry-run", "--kafka", "127.0.0.1:1").stdout
    assert "Skipped 50: no customer (a guest)" in summary
    cluster.start_worker("--ranker", "paper", "--at", max(time for _, _, time in rows))
    assert summary in run_freshrec("send", *export_files, *cluster.flags).stderr
    cluster.wait_for_lists(expected_lists)


@pytest.mark.parametrize(
    ("flags", "expected_error"),
    [
        (["--user-path", "a"], "--item-path"),
        (["--user-path", "a[", "--item-path", "b", "--time-path", "c"], "--user-path: it is not JMESPath"),
        (MAPPING_FLAGS, "--orders-topic"),
        ([*MAPPING_FLAGS, "--orders-topic", "nowhere"], "no topic nowhere"),
    ],
)
def test_worker_rejects_invalid_mapping(cluster, flags, expected_error):
    result = run_freshrec("worker", *flags, "--redis", cluster.redis_url, *cluster.flags, status=1)
    assert expected_error in result.stderr


def generate_orders():
    """Return shuffled order records, one for each status of each order, and the equivalent messages."""
    rng = random.Random(1)
    orders = []
    purchases = []
    for order_index in range(300):
        user_id = rng.choice([None, *range(1, 30)])
        item_ids = rng.sample(range(40), 3)
        time = T0 + order_index * DAY // 3
        statuses = ["pending", "paid", "shipped", "refunded"][: rng.randint(1, 4)]
        orders += [make_order(user_id, item_ids, status, time) for status in statuses]
        if user_id and statuses[-1] != "pending":
            purchases.append(make_purchase(user_id, *item_ids, at=time))
        if user_id and statuses[-1] == "refunded":
            purchases.append(make_purchase(user_id, *item_ids, at=time) | {"type": "refund"})
    rng.shuffle(orders)
    return orders, purchases


def read_rows(cluster, user_ids):
    """Return the stored (ratings, norm), or None, of each of `user_ids`."""
    return {
        user_id: user_state and (user_state["ratings"], user_state["norm"])
        for user_id, user_state in cluster.inspect_users(user_ids).items()
    }


@pytest.mark.usefixtures("apache_kafka")
def test_nested_orders_match_plain_purchases(cluster, tmp_path):
    """Each order is sent again at every change of status, and the records arrive in any order."""
    orders, purchases = generate_orders()
    user_ids = [str(user_id) for user_id in range(1, 30)]
    filtered_count = sum(order["status"] == "pending" or not order["customer"] for order in orders)
    time_flags = ("--at", T0 + 100 * DAY)
    cluster.produce(orders, "orders")
    cluster.flags += ["--orders-topic", cluster.get_topic_name("orders")]
    cluster.start_worker("--ranker", "paper", *time_flags, *MAPPING_FLAGS)

    plain_prefix = f"{cluster.prefix}-plain"
    with Cluster(cluster.kafka, cluster.redis_url, plain_prefix, tmp_path / "plain") as plain_cluster:
        plain_cluster.start_worker("--ranker", "paper", *time_flags)
        plain_cluster.produce(purchases)

        def check_rows_match():
            assert cluster.get_status()["records"] == {
                "accepted": len(orders) - filtered_count,
                "filtered": filtered_count,
                "rejected": 0,
            }
            rows = read_rows(cluster, user_ids)
            assert rows == read_rows(plain_cluster, user_ids)
            assert all(rows.values())

        wait_until(check_rows_match)

    orders_file = write_json_lines(Path("orders.jsonl"), orders)
    purchases_file = write_json_lines(Path("plain.jsonl"), purchases)
    expected_lists = collect_paper_lists("recommend", purchases_file, *time_flags)
    assert collect_paper_lists("recommend", orders_file, *MAPPING_FLAGS, *time_flags) == expected_lists
