"""CSV, JSON Lines, Parquet and xlsx files give the events of a clean file, or an error with the cause."""

import gzip
import json
from datetime import UTC, date
from pathlib import Path

import polars as pl
import pytest
import xlsxwriter

from freshrec.errors import InputError
from streams.messages.timestamps import parse_time
from tests.support.input_files import (
    CLEAN_CSV,
    CLEAN_EVENTS,
    T0_DATETIME,
    get_user_item_pairs,
    read_content,
    read_file,
)
from tests.support.pipeline_harness import T0

WORKBOOK_OPTIONS = {"default_date_format": "dd/mm/yy"}


def build_workbook(*rows):
    """Return the bytes of an xlsx workbook whose one worksheet holds `rows`."""
    with xlsxwriter.Workbook("file.xlsx", WORKBOOK_OPTIONS) as workbook:
        worksheet = workbook.add_worksheet()
        for row_index, row in enumerate(rows):
            worksheet.write_row(row_index, 0, row)
    return Path("file.xlsx").read_bytes()


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        "\ufeff" + CLEAN_CSV,
        CLEAN_CSV.replace("\n", "\r\n"),
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace(",", ";"),
        "sep=;\n" + CLEAN_CSV.replace(",", ";"),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", " , "),
        CLEAN_CSV.replace("\n", ",,\n\n,,\n"),
        CLEAN_CSV.replace("user_id,item_id,timestamp", '"User ID",ItemId,TIMESTAMP'),
        CLEAN_CSV.replace("user_id,item_id,timestamp", "CustomerID,StockCode,InvoiceDate"),
        CLEAN_CSV.replace("user_id,item_id,timestamp", "customer email,SKU,created at"),
        CLEAN_CSV.replace("17850", "17850.0").replace("ë", "e\u0308"),
        CLEAN_CSV.replace(str(T0), "2023-11-14 22:13:20"),
        "\nOrders, November\nCustomer,all\n\n" + CLEAN_CSV.rstrip(),
        f'note,timestamp,item_id,user_id\n"two\nlines, quoted",{T0},007,Zoë\n12" rule,{T0},x,17850\n',
        "Customer,Product,Date,Time,Type\nZoë,007,14.11.2023,22:13:20,mug\n17850,x,14.11.2023,22:13:20,cap\n",
        (
            f'{{"user_id": "Zoë", "item_id": "007", "timestamp": {T0}}}\n\n'
            f'{{"user_id": 17850, "item_ids": ["x"], "timestamp": {T0}}}'
        ),
        (
            f'{{"CustomerID": "Zoë", "sku": "007", "date": {T0}}}\n'
            f'{{"CustomerID": 17850.0, "sku": "x", "date": {T0}}}'
        ),
    ],
)
@pytest.mark.parametrize("is_compressed", [False, True])
async def test_text_variants_give_same_events(content, is_compressed):
    assert await read_content(gzip.compress(content.encode()) if is_compressed else content) == CLEAN_EVENTS


@pytest.mark.parametrize("content", ["", "\n\n", "user_id,item_id,timestamp\n"])
async def test_empty_file_is_reported(content, caplog):
    assert await read_content(content) == []
    assert "no rows in file.csv" in caplog.text


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (CLEAN_CSV.encode("utf-16"), "not UTF-8"),
        (gzip.compress(CLEAN_CSV.encode(), mtime=0)[:-12], "not a whole gzip"),
        (CLEAN_CSV.replace("user_id", "who"), "--user-column. It has: who, item_id, timestamp"),
        (
            CLEAN_CSV.replace("timestamp", "timestamp,User ID"),
            "user: user_id, User ID. Choose one with --user-column",
        ),
        ("customer,SKU,product_id,date\n", "item: SKU, product_id. Choose one with --item-column"),
        (CLEAN_CSV.replace("Zoë", '"Zoë'), "line 2 .*stray quote"),
        (CLEAN_CSV.replace(str(T0), "soon"), "No row"),
        ('[\n{"user_id": 1}]', "one JSON document"),
        ('{"customer": {"id": 1}}', "--user-path"),
    ],
)
async def test_unusable_file_raises_with_cause(content, expected_error):
    with pytest.raises(InputError, match=expected_error):
        await read_content(content)


async def test_undecodable_or_truncated_row_is_skipped(caplog):
    assert await read_content(CLEAN_CSV.encode("cp1252")) == CLEAN_EVENTS[1:]
    assert "not UTF-8 text; save the file as CSV UTF-8. Such as file.csv line 2" in caplog.text

    template = b'{"user_id": "%s", "item_id": "x", "timestamp": %d}\n'
    content = b'"x"}\n' + template % (b"caf\xe9", T0) + template % (b"17850", T0)
    assert await read_content(content) == CLEAN_EVENTS[1:]
    assert "Used 1 of 3 rows" in caplog.text


async def test_tsv_quotes_never_drop_rows():
    """A database writes TSV without quoting. A quote that would join two rows is an error."""
    template = f'user_id\ttitle\titem_id\ttimestamp\na\t%s\tx\t{T0}\nb\tRuler 12"\ty\t{T0}\n'
    assert get_user_item_pairs(await read_content(template % '"Best" mug')) == [("a", "x"), ("b", "y")]
    with pytest.raises(InputError, match="stray quote"):
        await read_content(template % '"Best mug')


async def test_json_with_export_fields_is_interpreted(caplog):
    """A record with `user_id` and `item_ids` is read as a table row if a column setting is given."""
    refund = json.dumps({"user_id": "a", "item_ids": ["x", "y"], "when": T0, "quantity": -1})
    assert get_user_item_pairs(await read_content(refund)) == [("a", "x", "refund"), ("a", "y", "refund")]
    assert "Used 1: no timestamp" in caplog.text
    caplog.clear()
    events = await read_content(f'{refund}\n{{"type": "erase", "user_id": "b"}}', time_column="when")
    assert events[:2] == [("a", "x", T0 * 1000, True), ("a", "y", T0 * 1000, True)]
    assert events[2].user_id == "b"

    await read_content('{"user_id": "a", "item_id": "x"}', user_path="a", item_path="b", time_path="c")
    assert "Used 1: no timestamp" in caplog.text

    nested_order = json.dumps({"customer_id": 1, "created_at": T0, "line_items": [{"product_id": 1}]})
    with pytest.raises(InputError, match="--user-path"):
        await read_content(nested_order)


async def test_parquet_reads_typed_columns(caplog):
    """A 64-bit integer id is exact, a rounded float id is skipped, and a truncated file is an error."""
    columns = {
        "customer_id": [2**63 - 1, None],
        "sku": [17850.0, 1.0],
        "created_at": [T0_DATETIME.replace(tzinfo=UTC)] * 2,
    }
    frame = pl.DataFrame(columns).with_columns(pl.col("created_at").dt.convert_time_zone("Asia/Kolkata"))
    frame.write_parquet("[a].pq")  # The name must not be expanded as a glob.
    assert await read_file("[a].pq") == [("9223372036854775807", "17850", T0 * 1000, False)]

    frame = pl.DataFrame({"user": ["a", "b"], "item": [2.0**60, 1], "date": [date(2020, 1, 2)] * 2})
    frame.write_parquet("b")
    assert await read_file("b") == [("b", "1", parse_time("2020-01-02"), False)]
    assert "rounded the id" in caplog.text

    with pytest.raises(InputError, match="whole Parquet"):
        await read_content(Path("b").read_bytes()[:-20])


async def test_parquet_lists_and_decimals_are_ids():
    columns = {
        "customer_id": pl.Series(["17850", "0"]).cast(pl.Decimal(38, 9)),
        "product_id": [[1, 2], [3]],
        "date": [T0_DATETIME] * 2,
    }
    pl.DataFrame(columns).write_parquet("file")
    assert get_user_item_pairs(await read_file("file")) == [("17850", "1"), ("17850", "2")]


async def test_xlsx_reads_every_matching_worksheet(caplog):
    leading_rows = [["Orders"], [], ["Customer ID", "StockCode", "InvoiceDate"]]
    rows_by_title = {
        "One": [["Zoë", "007", T0_DATETIME]],
        "Two": [[17850, "x", T0_DATETIME], [None, "x", T0_DATETIME]],
    }
    with xlsxwriter.Workbook("orders.xlsx", WORKBOOK_OPTIONS) as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Exported by the shop")
        workbook.add_worksheet("Empty")
        for title, rows in rows_by_title.items():
            worksheet = workbook.add_worksheet(title)
            for row_index, row in enumerate([*leading_rows, *rows], 1):
                worksheet.write_row(row_index, 1, row)
    assert await read_file("orders.xlsx") == CLEAN_EVENTS
    assert "orders.xlsx, sheet Two line 6" in caplog.text

    with pytest.raises(InputError, match="whole xlsx"):
        await read_content(Path("orders.xlsx").read_bytes()[:200])


async def test_xlsx_dates_times_and_long_ids(caplog):
    header = ["customer", "sku", "date", "time", "status"]
    day = date(2023, 11, 14)
    separate_time = build_workbook(header, ["Zoë", "007", day, T0_DATETIME.time(), "paid"])
    assert await read_content(separate_time) == CLEAN_EVENTS[:1]

    cancelled_and_reordered = build_workbook(
        header, ["a", "x", day, None, "cancelled"], ["a", "x", day, None, "paid"]
    )
    events = await read_content(cancelled_and_reordered)
    assert get_user_item_pairs(events) == [("a", "x")]

    long_ids = build_workbook(header, [1234567890123456789, "x", day], [7, "1234567890123456789", day])
    assert get_user_item_pairs(await read_content(long_ids)) == [("7", "1234567890123456789")]
    assert "rounded the id" in caplog.text

    typed_and_text_dates = build_workbook(header, ["a", "x", date(2023, 5, 1)], ["a", "x", "13/01/2023"])
    with pytest.raises(InputError, match="may have swapped"):
        await read_content(typed_and_text_dates)
