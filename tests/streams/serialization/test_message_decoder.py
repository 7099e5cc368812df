"""The meaning of the type, status, quantity and stock fields of a message."""

import pytest

from recommender.events import EventType, hash_order_id
from streams.serialization.event_parser import parse_batches
from tests.support.pipeline_harness import T0, make_batch

RECORD = {"user_id": "u", "item_id": "i", "timestamp": T0}


def make_line(event_type="purchase", order=None, quantity=0, value=0, item="i"):
    return (item, EventType[event_type.upper()], hash_order_id(order) if order else 0, quantity, value)


def parse_lines(*records):
    """Return the lines of `records` as `make_line` does, and the filtered count. None may be rejected."""
    events, rejections, filtered_count = parse_batches(make_batch("purchases", records))
    assert rejections == []
    lines = events.lines[["item", "event_type", "order_hash", "quantity", "value"]].tolist()
    return [(events.item_ids[item], *details) for item, *details in lines], filtered_count


@pytest.mark.parametrize(
    ("fields", "expected_lines"),
    [
        ({"quantity": "2", "price": "£2.50"}, [make_line(quantity=2, value=5)]),
        ({"Qty": 2, "line_total": 7, "price": 1, "OrderNo": 17.0}, [make_line("purchase", "17", 2, 7)]),
        ({"type": "track", "event": "Order Completed"}, [make_line()]),
        ({"action": "created", "state": "CA", "cancelled_at": False}, [make_line()]),
        ({"quantity": -1, "order_id": "C1", "value": -3}, [make_line("refund", None, 1, 3)]),
        ({"type": "refund", "quantity": -1, "order_id": "A"}, [make_line("refund", "A", 1)]),
        ({"type": "refund", "event": "order"}, [make_line("refund")]),
        ({"event_type": "credit note", "order_id": "C1"}, [make_line("refund")]),
        ({"type": "refund", "order_id": "A", "item_id": None}, [make_line("refund", "A", item="")]),
        ({"status": "refunded", "order_id": "A", "item_id": None}, [make_line("refund", "A", item="")]),
        ({"status": "wc-cancelled"}, [make_line("cancellation")]),
        ({"financial_status": "voided", "order_id": "A"}, [make_line("cancellation", "A")]),
        ({"status": "failed", "cancelled_at": "2023-11-15"}, [make_line("cancellation")]),
        ({"event_type": "cancel", "order_id": "A"}, [make_line("cancellation", "A")]),
        ({"event_type": "cancel"}, [make_line("refund")]),
        ({"status": "Returned", "qty": 2}, [make_line(quantity=2), make_line("refund", quantity=2)]),
        ({"status": "refunded", "timestamp": None}, [make_line("refund")]),
        (
            {"item_ids": ["j", "j"], "quantity": 2, "value": 9},
            [make_line(quantity=2, value=3), make_line(quantity=4, value=6, item="j")],
        ),
        ({"event_type": "view"}, []),
        ({"type": "add_to_cart", "item_id": None}, []),
        ({"event": "newsletter"}, []),
        ({"quantity": 0}, []),
        ({"order_status": "Failed"}, []),
        ({"status": "cancelled", "timestamp": "2023-11-14"}, []),
        *(({"user_id": user_id}, []) for user_id in (None, "", "Guest", "NULL", "undefined")),
    ],
    ids=lambda value: repr(value)[:60],
)
def test_record_meaning(fields, expected_lines):
    assert parse_lines(RECORD | fields) == (expected_lines, int(not expected_lines))


@pytest.mark.parametrize("name", ["quantity", "value", "price", "order_id", "status", "date"])
@pytest.mark.parametrize(
    "value",
    [b"1e999", b"9" * 5000, b'"%b"' % (b"x" * 600), b"{}", b"[1]", b"true", b'""', b'"\xff"'],
    ids=lambda value: repr(value)[:20],
)
def test_odd_value_keeps_purchase(name, value):
    record = b'{"user_id": "u", "item_id": "i", "%b": %b}' % (name.encode(), value)
    ((item_id, event_type, _, quantity, revenue),), _ = parse_lines(record)
    assert (item_id, event_type, quantity, revenue) == ("i", EventType.PURCHASE, 0, 0)


@pytest.mark.parametrize("value", ["03/04/2024", "1970-01-01T00:00:00Z", "2999-01-01T00:00:00Z"])
@pytest.mark.parametrize("name", ["created_at", "InvoiceDate"])
def test_invalid_time_alias_is_rejected(name, value):
    record = {"user_id": "u", "item_id": "i", name: value}
    events, rejections, _ = parse_batches(make_batch("purchases", [record]))
    assert (len(events), [rejection.code for rejection in rejections]) == (0, ["bad_time"])
    assert parse_lines(record | {"timestamp": T0}) == ([make_line()], 0)


@pytest.mark.parametrize("extra_fields", [{}, {"status": "paid"}])
def test_refund_quantity_requires_item(extra_fields):
    record = {"type": "refund", "user_id": "u", "order_id": "A", "quantity": 1} | extra_fields
    events, (rejection,), _ = parse_batches(make_batch("purchases", [record]))
    assert (len(events), rejection.reason) == (0, "A refund with `quantity` requires `item_id`")


def test_unknown_fields_do_not_hide_aliases():
    """The decoder learns to skip the unknown fields of earlier records."""
    record = RECORD | {"session": 1, 'a"b': 2, "ignored_0": 3}
    plain_record = RECORD | {"session": 1, "ignored_0": 3}
    assert parse_lines(record, plain_record, plain_record | {"status": "draft"}) == ([make_line()] * 2, 1)


def test_time_alias_dates_purchase_but_not_erasure():
    records = [
        {"user_id": "u", "item_id": "i", "created_at": T0},
        {"user_id": "u", "item_id": "i", "date": "2023-11-14", "time": "22:13:20"},
        {"user_id": "guest", "type": "erase", "created_at": T0, "status": "failed"},
    ]
    batch = make_batch("purchases", records)
    events = parse_batches(batch).events
    assert events.lines["time"].tolist() == [T0 * 1000] * 2
    assert events.erasures == [("guest", batch.timestamps[0])]


@pytest.mark.parametrize(
    ("fields", "expected_fields"),
    [
        ({"in_stock": False}, {"available": False}),
        ({"inStock": 12, "recommendable": "no"}, {"available": True, "recommendable": False}),
        ({"available": "0", "in_stock": True}, {"available": False}),
        ({"available": None, "in_stock": "yes", "colour": "red"}, {"available": True}),
    ],
)
def test_stock_formats(fields, expected_fields):
    (change,) = parse_batches(make_batch("items", [{"item_id": "i"} | fields])).events.item_changes
    assert change.fields == expected_fields
