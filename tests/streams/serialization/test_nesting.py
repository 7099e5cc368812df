"""The limit of 100 levels of JSON nesting applies to topics and to files."""

import json

import pytest

from streams.common.mapping_settings import MappingSettings
from streams.serialization.event_parser import parse_batches
from streams.serialization.nesting import NestingError, check_nesting
from streams.serialization.order_mapper import OrderMapper
from tests.support.commands import run_freshrec
from tests.support.pipeline_harness import T0, make_batch


def make_nested_order(depth, customer="ann"):
    """Return an order of `customer` whose JSON has `depth` levels of nesting."""
    nested_lists = json.loads("[" * (depth - 1) + "]" * (depth - 1))
    return {"customer": customer, "items": ["mug"], "time": T0, "extra": nested_lists}


def test_order_topic_nesting_limit():
    mapper = OrderMapper(MappingSettings(user_path="customer", item_path="items", time_path="time"))
    orders = [make_nested_order(100), make_nested_order(101), make_nested_order(101, customer=None)]
    events, rejections, _ = parse_batches(make_batch("orders", orders), mapper=mapper)
    assert len(events) == 1
    assert [(rejection.offset, rejection.code) for rejection in rejections] == [
        (1, "over_limit"),
        (2, "over_limit"),
    ]


@pytest.mark.parametrize(
    "flags",
    [
        ["--user-path", "customer", "--item-path", "items", "--time-path", "time"],
        ["--user-column", "customer", "--item-column", "items", "--time-column", "time"],
    ],
    ids=["orders", "table"],
)
def test_file_nesting_limit(flags, tmp_path):
    path = tmp_path / "orders.jsonl"
    path.write_text("".join(json.dumps(make_nested_order(depth)) + "\n" for depth in (100, 101)))
    summary = run_freshrec("send", path, "--dry-run", *flags).stdout
    assert "Used 1 of 2" in summary
    assert "100 levels" in summary


def test_brackets_in_strings_are_not_nesting():
    check_nesting(b'"' + b'[\\"' * 300_000)  # unterminated, with many escaped quotes
    with pytest.raises(NestingError):
        check_nesting(b'"\\\\"' + b"[" * 101)
