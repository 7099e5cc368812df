"""The interpretation of a table's columns and rows as purchases, refunds, erasures and items."""

import json

import pytest

from freshrec.errors import InputError
from streams.messages.timestamps import parse_time
from tests.support.input_files import CLEAN_EVENTS, get_user_item_pairs, read_content
from tests.support.pipeline_harness import DAY, T0


async def test_column_settings_override_detection(caplog):
    """Names match in any case, and the selected columns are reported."""
    content = f"who,Customer ID,SKU,product_id,when\nZoë,1,007,2,{T0}\n"
    events = await read_content(content, user_column="WHO", item_column="sku", time_column="when")
    assert events == CLEAN_EVENTS[:1]
    assert "file.csv: user from who, item from SKU, time from when." in caplog.text
    with pytest.raises(InputError, match="no column 'buyer'"):
        await read_content(content, user_column="buyer")


async def test_summary_reports_each_skip_reason(caplog):
    """Each reason has a count and the location of an example."""
    skip_reasons_by_row = {
        f"a,x,{T0},Purchase,2": None,
        f"a,x,{T0},,-1": None,
        f"a,x,{T0},REFUND,": None,
        f"a,x,{T0},,(2)": None,
        f"erased,,{T0},erase,": None,
        f"a,x,{T0},view,1": "not a purchase or a refund",
        f"NULL,x,{T0},,1": "no customer (a guest)",
        f"a,,{T0},,1": "no item",
        "a,x,,,1": "no time",
        "a,x,2099-01-01,,1": "the time is not usable",
        f"a,x,{T0},,0": "a quantity of 0",
        f"a,x,{T0 + 1},,some": None,
        f"1.23457E+18,x,{T0},,1": (
            "a spreadsheet has rounded the id; export it again with that column as text"
        ),
        f"a,b,x,{T0},,1": "more cells than the header; quote any that hold the separator",
    }
    events = await read_content(
        "\n".join(["user_id,item_id,timestamp,event type,quantity", *skip_reasons_by_row])
    )
    assert get_user_item_pairs(events) == [("a", "x"), *[("a", "x", "refund")] * 2, ("a", "x")]
    assert events[-1] == ("erased", T0 * 1000)
    assert "Used 6 of 14 rows, 3 of them refunds." in caplog.text
    assert "Used 1: the quantity is not a number, and is left out" in caplog.text
    for line_number, reason in enumerate(skip_reasons_by_row.values(), 2):
        if reason is not None:
            assert f"Skipped 1: {reason}. Such as file.csv line {line_number}: " in caplog.text


async def test_guest_ids_and_reused_order_numbers():
    """By default 0 is a guest under `customer_id` only. A reused order number does not inherit a customer."""
    template = f"order,%s,item_id,timestamp\n1,0,x,{T0}\n2,walk-in,x,{T0}\n1,,y,{T0 + DAY}\n"
    assert get_user_item_pairs(await read_content(template % "user_id")) == [("0", "x"), ("walk-in", "x")]
    assert get_user_item_pairs(await read_content(template % "customer_id")) == [("walk-in", "x")]
    assert get_user_item_pairs(await read_content(template % "customer_id", guest_ids="walk-in")) == [
        ("0", "x")
    ]

    records = [{"user_id": user_id, "item_id": "x", "timestamp": T0} for user_id in (0, 1)]
    json_lines = "".join(f"{json.dumps(record)}\n" for record in records)
    assert get_user_item_pairs(await read_content(json_lines, guest_ids="0")) == [("1", "x")]


async def test_row_state_does_not_affect_other_rows():
    """One row's cancellation or missing customer is not shared with the other rows of its order."""
    rows = [
        "order,customer,item,date,qty,status,cancelled at,type",
        f"1,a,x,{T0},1,paid,,Cartridge",
        f"1,a,y,{T0},1,paid,2023-12-01,Cartridge",
        f"1,,z,{T0},1,paid,,Cartridge",
        f"2,a,x,{T0},-1,refunded,0000-00-00 00:00:00,Cartridge",
    ]
    assert get_user_item_pairs(await read_content("\n".join(rows))) == [
        ("a", "x"),
        ("a", "y", "cancellation"),
        ("a", "x", "refund"),
    ]


@pytest.mark.parametrize(
    "content",
    [
        'item_id,launched_at,title,categories,available\n1,19691114,"Mug, blue",a | b,No\n2,,,,\n',
        (
            "Products\n\n"
            "SKU;Release date;Name;Category;In stock?\r\n"
            "1.0;14.11.1969;Mug, blue;a|b;0\r\n"
            ";;;;\r\n"
            "2\r\n"
        ),
        (
            '{"sku": 1, "launched": "14 Nov 1969", "name": "Mug, blue", '
            '"category": ["a", "b"], "available": false}\n'
            '{"sku": 2}'
        ),
    ],
)
async def test_items_file_variants_give_same_fields(content):
    expected_fields = {
        "launched_at": parse_time("1969-11-14"),
        "title": "Mug, blue",
        "categories": ["a", "b"],
        "available": False,
    }
    assert await read_content(content, kind="items") == [("1", expected_fields), ("2", {})]
