"""Order exports in the layouts of Shopify and WooCommerce."""

import csv
import io

import pytest

from freshrec.readers.formats import tables
from tests.support.input_files import get_user_item_pairs, read_content
from tests.support.pipeline_harness import T0

SHOPIFY_HEADER = ["Name", "Email", "Financial Status", "Paid at", "Created at", "Lineitem quantity", "Lineitem name", "Lineitem sku", "Billing Name", "Cancelled at", "Id"]  # fmt: skip
SHOPIFY_ROWS = [
    ["#1", "Ann@x.test", "paid", "2023-11-15 10:00:00 +0100", "2023-11-14 23:13:20 +0100", "1", "Mug", "M", "Ann", "", "5"],
    ["#1", "", "", "", "", "2", "Tea, loose", "", "", "", ""],
    ["#2", "bob@x.test", "refunded", "", "2023-11-14 23:13:20 +0100", "1", "Mug", "M", "Bob", "", "6"],
    ["#2", "bob@x.test", "", "", "2023-11-14 23:13:20 +0100", "1", "Pot", "P", "", "", ""],
    ["#3", "", "paid", "", "2023-11-14 23:13:20 +0100", "1", "Pot", "P", "", "", "7"],
    ["#3", "", "", "", "", "1", "Mug", "M", "", "", ""],
    ["#4", "cy@x.test", "paid", "", "2023-11-14 23:13:20 +0100", "1", "Pot", "P", "Cy", "2023-11-16", "8"],
    ["#5", "ann@x.test", "partially_refunded", "", "2023-11-15 23:13:20 +0100", "1", "Mug, blue", "M", "Ann", "", "9"],
]  # fmt: skip

WOOCOMMERCE_EXPORTS = {
    "row_per_item": (
        "order_id,order_date,status,customer_id,billing_email,item_id,item_product_id,item_sku,item_quantity\n"
        "1,{time},wc-completed,7,a@x.test,901,11,,1\n"
        "1,{time},wc-completed,7,a@x.test,902,12,S,1\n"
        "2,{time},processing,0,g@x.test,903,11,,1\n"
        "3,{time},wc-failed,8,b@x.test,904,11,,1\n"
        "4,{time},Cancelled,8,b@x.test,905,12,S,1\n"
    ),
    "order_fields_on_first_row": (
        '"Order Number","Order Status","Order Date","Email (Billing)","Customer User ID","Item #",SKU,"Product Id","Quantity (- Refund)"\n'
        "1,Completed,{time},a@x.test,7,1,,11,1\n"
        ",,,,,2,S,12,1\n"
        ",,,,,3,T,13,0\n"
        "2,Processing,{time},g@x.test,0,1,,11,1\n"
        ",,,,,2,S,12,1\n"
    ),
    "items_in_one_cell": (
        "order_id,order_date,status,customer_id,line_items\n"
        "1,{time},completed,7,id:901|name:Mug|product_id:11|sku:;id:902|product_id:12|sku:S\n"
        "2,{time},completed,0,product_id:11\n"
        "3,{time},completed,8,\n"
    ),
    "column_per_item": (
        "order_id,order_date,status,customer_id,line_item_1,line_item_2\n"
        "1,{time},completed,7,name:Mug|product_id:11,name:Pot|product_id:12\n"
        "3,{time},refunded,8,name:Mug|product_id:11,\n"
    ),
}


@pytest.mark.parametrize(("rows_per_frame", "is_reversed"), [(100, False), (1, False), (3, True)])
async def test_shopify_export_gives_purchases_and_titles(monkeypatch, caplog, rows_per_frame, is_reversed):
    """A cancelled order becomes a cancellation, and a refunded one a purchase and its refund."""
    monkeypatch.setattr(tables, "ROWS_PER_FRAME", rows_per_frame)
    rows = SHOPIFY_ROWS[::-1] if is_reversed else SHOPIFY_ROWS
    buffer = io.StringIO()
    csv.writer(buffer).writerows([SHOPIFY_HEADER, *rows])

    events = await read_content(buffer.getvalue())
    purchases = [("ann@x.test", "M"), ("ann@x.test", "M"), ("ann@x.test", "Tea, loose")]
    returned = [("bob@x.test", "M"), ("bob@x.test", "P")]
    reversals = [("cy@x.test", "P", "cancellation"), *((*pair, "refund") for pair in returned)]
    lines = sorted([*purchases, *returned, *reversals])
    assert sorted(get_user_item_pairs(events)) == lines
    assert ("ann@x.test", "Tea, loose", T0 * 1000, False) in events
    item_changes = dict(events[len(lines) :])
    assert item_changes == {"M": {"title": "Mug, blue"}, "Tea, loose": {"title": "Tea, loose"}}
    for summary_line in ("Used 1: the order was cancelled", "Skipped 2: no customer", "Used 1: no SKU"):
        assert summary_line in caplog.text


@pytest.mark.parametrize("layout", WOOCOMMERCE_EXPORTS)
async def test_woocommerce_layouts_give_same_purchases(layout):
    content = WOOCOMMERCE_EXPORTS[layout].format(time="2023-11-14 22:13")
    reversed_lines = {
        "row_per_item": [("8", "12", "cancellation")],
        "column_per_item": [("8", "11"), ("8", "11", "refund")],
    }
    expected_lines = [("7", "11"), ("7", "12"), *reversed_lines.get(layout, ())]
    assert get_user_item_pairs(await read_content(content)) == expected_lines
