"""Parsing of purchase and item records into events and rejections."""

import json
from itertools import permutations

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recommender import Settings
from recommender.events import EventType
from recommender.index.catalogue import Catalogue
from recommender.index.index import Index
from store.event_log.log import _decode_events, _encode_events
from streams.messages.schemas import ItemMessage, PurchaseMessage
from streams.messages.timestamps import parse_time
from streams.serialization.event_parser import parse_batches
from tests.support.pipeline_harness import T0, get_order_lines, make_batch

VALID_RECORD = {"user_id": "u", "item_id": "i", "timestamp": T0}


def test_parser_reads_baskets_refunds_and_numeric_ids():
    """Unknown fields are ignored, and an event with no timestamp takes its record's."""
    basket = {"user_id": 17850, "item_ids": [7, "007"], "timestamp": T0, "price": {"any": ["thing"]}}
    refund = {"type": "refund", "user_id": "17850", "item_id": "7"}
    batch = make_batch("purchases", [basket, refund])
    events, rejections, _ = parse_batches(batch)
    assert rejections == []
    assert get_order_lines(events) == [
        ("17850", "7", T0 * 1000, False),
        ("17850", "007", T0 * 1000, False),
        ("17850", "7", batch.timestamps[1], True),
    ]


@pytest.mark.parametrize(
    ("record", "expected_reason"),
    [
        (b'{"user_id": "u", ', "truncated"),
        (b"not json", "malformed"),
        (b"", "truncated"),
        (b'{"user_id": "\xff", "item_id": "i"}', "UTF-8"),
        (json.dumps(VALID_RECORD).encode() * 2, "trailing"),
        (b'{"user_id": "u", "item_id": "i", "x": ' + b"[" * 200_000, "nested"),
        (b'{"user_id": "u", "item_id": "i", "x": ' + b"[" * 100 + b"]" * 100 + b"}", "limit of 100 levels"),
        (VALID_RECORD | {"user_id": 10**512}, "limit of 512 digits"),
        (VALID_RECORD | {"item_ids": [-(10**512)]}, "limit of 512 digits"),
        (None, "tombstone"),
        ([VALID_RECORD], "got `array`"),
        ({"item_id": "i"}, "user_id"),
        ({"user_id": "u"}, "item_id"),
        ({"user_id": "u", "item_ids": []}, "item_id"),
        ({"user_id": "u", "item_ids": ["i", None]}, "item_ids[1]"),
        (VALID_RECORD | {"user_id": 1.5}, "user_id"),
        (VALID_RECORD | {"user_id": True}, "user_id"),
        ({"type": "erase", "user_id": ""}, "user_id"),
        (VALID_RECORD | {"item_id": "x" * 513}, "item_id"),
        (VALID_RECORD | {"type": "refnud"}, "type"),
        (VALID_RECORD | {"type": ["erase"]}, "type"),
        ({"user_id": "u", "type": "refund", "order_id": "N/A"}, "item_id"),
        (VALID_RECORD | {"timestamp": "12/1/2010"}, "not a time"),
        (VALID_RECORD | {"timestamp": 10**400}, "not a time"),
        (VALID_RECORD | {"timestamp": 1e308}, "not a time"),
        (VALID_RECORD | {"timestamp": -1}, "before 1990"),
        (VALID_RECORD | {"timestamp": "2099-01-01"}, "in the future"),
        (VALID_RECORD | {"note": "x" * 1_000_000}, "larger than"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_invalid_record_is_rejected_with_reason(record, expected_reason):
    """The valid records before and after it are accepted."""
    batch = make_batch("purchases", [VALID_RECORD, record, VALID_RECORD | {"item_id": "j"}])
    events, (rejection,), _ = parse_batches(batch)
    assert expected_reason in rejection.reason
    assert rejection.offset == 1
    assert [item_id for _, item_id, _, _ in get_order_lines(events)] == ["i", "j"]


def test_record_at_every_limit_is_accepted():
    record = VALID_RECORD | {
        "user_id": 10**512 - 1,
        "item_id": "é" * 512,
        "x": json.loads("[" * 99 + "]" * 99),
        "text": '\\"[{' * 200,  # Brackets in a string do not count as nesting.
        "padding": "",
    }
    record["padding"] = "x" * (1_000_000 - len(json.dumps(record)))
    assert parse_batches(make_batch("purchases", [record])).rejections == []


def replace_byte(value, offset, replacement):
    return value[:offset] + replacement + value[offset + 1 :]


ALIASES = ("event_type", "status", "cancelled_at", "qty", "price", "in_stock", "created_at", '"')
FIELD_NAMES = sorted({*PurchaseMessage.__struct_fields__, *ItemMessage.__struct_fields__, *ALIASES})
EDGE_CASE_VALUES = st.sampled_from(
    ["refund", "erase", "2024-02-30", "0001-01-01T00:00+14:00", "1" * 400, "\ud800", T0]
)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | EDGE_CASE_VALUES,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
FIELD_OVERRIDES = st.dictionaries(st.sampled_from(FIELD_NAMES), JSON_VALUES, max_size=3)
MUTATED_RECORDS = FIELD_OVERRIDES.map(lambda overrides: VALID_RECORD | overrides)
ENCODED_VALUES = (JSON_VALUES | MUTATED_RECORDS | MUTATED_RECORDS).map(
    lambda value: json.dumps(value).encode()
)
CORRUPTED_VALUES = st.builds(replace_byte, ENCODED_VALUES, st.integers(0, 80), st.binary(max_size=3))


@settings(max_examples=400)
@given(
    st.sampled_from(["purchases", "items"]),
    st.lists(st.binary() | ENCODED_VALUES | CORRUPTED_VALUES, max_size=5),
)
def test_arbitrary_bytes_are_accepted_filtered_or_rejected(kind, values):
    """A record parses the same alone as in a batch. Its events can be applied, and its rejection encoded."""
    records = [*values, VALID_RECORD]
    events, rejections, _ = parse_batches(make_batch(kind, records))

    single_results = [parse_batches(make_batch(kind, [record])) for record in records]
    for result in single_results:
        assert bool(len(result.events)) + len(result.rejections) + result.filtered_count == 1
    assert len(events) == sum(len(result.events) for result in single_results)
    rejected_offsets = [offset for offset, result in enumerate(single_results) if result.rejections]
    assert [rejection.offset for rejection in rejections] == rejected_offsets
    assert len(json.loads(msgspec.json.encode(rejections))) == len(rejections)

    index = Index(Settings(ranker="pure"))
    index.apply_events(_decode_events(_encode_events(events), migrated_at=0), T0 * 1000)
    assert "i" in index.items.ids
    assert msgspec.json.decode(msgspec.json.encode(index.catalogue)).keys() == index.catalogue.keys()


def test_item_fields_ignore_arrival_order():
    records = [
        {
            "item_id": 1,
            "timestamp": T0,
            "launched_at": "1925-01-01",
            "categories": ["a", "b"],
            "recommendable": False,
        },
        {
            "item_id": 1,
            "timestamp": T0 + 1,
            "categories": ["b", "c"],
            "available": True,
            "attributes": {"n": 1},
        },
        {"item_id": 1, "timestamp": T0 + 1, "title": "Mug", "available": False, "attributes": {"n": 2}},
    ]
    for permutation in permutations(records):
        catalogue = Catalogue()
        for change in parse_batches(make_batch("items", permutation)).events.item_changes:
            catalogue.apply_change(change)
        assert {name: value for name, (*_, value) in catalogue["1"].items()} == {
            "launched_at": parse_time("1925-01-01"),
            "categories": ["b", "c"],
            "title": "Mug",
            "available": True,
            "recommendable": False,
            "attributes.n": "2",
        }
        assert not catalogue.is_offered("1")


@pytest.mark.parametrize("event_type", EventType)
def test_every_event_type_has_a_message_type(event_type):
    message = {"type": event_type.name.lower(), "user_id": "u", "item_id": "i"}
    events = parse_batches(make_batch("purchases", [message])).events
    assert events.lines["event_type"].tolist() == [event_type]
