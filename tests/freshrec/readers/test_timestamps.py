"""Timestamp formats, time zones and the detection of day-month order in input files."""

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from freshrec.errors import InputError
from freshrec.readers.formats import tables
from freshrec.readers.interpretation.timestamps import TimestampParser
from freshrec.settings.app import AppSettings
from streams.messages.timestamps import parse_time
from tests.support.input_files import read_content
from tests.support.pipeline_harness import T0

TIME_LIKE_TEXT = st.text("0123456789:/-. TZ+eapmJan\u0663", max_size=26)


async def read_times(*cells, **setting_values):
    """Read a CSV file whose date column holds `cells`, and return their times in milliseconds."""
    rows = "".join(f'a,x,"{cell}"\n' for cell in cells)
    return [line.time_ms for line in await read_content(f"customer,sku,date\n{rows}", **setting_values)]


@pytest.mark.parametrize(
    "cell",
    [
        "2010-12-13T08:26:00Z",
        "2010-12-13 09:26:00 +0100",
        "2010-12-13T02:56-05:30",
        "2010/12/13 8:26",
        "1292228760",
        "1292228760000",
        "1292228760.0",
        "1292228760000000",
        "20101213082600",
        "20101213T082600Z",
        "12/13/2010 8:26",
        "13/12/2010 08:26:00",
        "13.12.2010, 08:26",
        "12/13/10 8:26 AM",
        "13-Dec-10 8:26",
        "December 13, 2010 8:26 am",
        "Mon, 13 Dec 2010 08:26:00 GMT",
        "2010-12-13 08:26:00.000 UTC",
    ],
)
async def test_common_formats_give_same_time(cell):
    assert await read_times(cell) == [1_292_228_760_000]


async def test_dates_and_twelve_hour_times():
    assert await read_times("20101201", "2010-12-01", "1 Dec 2010 12:00 AM") == [parse_time("2010-12-01")] * 3
    assert await read_times("2010-12-01 12:30 pm") == [parse_time("2010-12-01T12:30")]


async def test_timezone_applies_only_to_local_times():
    utc_times_by_cell = {
        "2010-07-01 12:00": "2010-07-01T11:00",
        "2010-12-01 12:00": "2010-12-01T12:00",
        "2010-03-28 01:30": "2010-03-28T01:30",  # in the hour that daylight saving time skips
        "2010-07-01T12:00Z": "2010-07-01T12:00",
        "1277985600": "2010-07-01T12:00",
    }
    expected = [parse_time(utc_time) for utc_time in utc_times_by_cell.values()]
    assert await read_times(*utc_times_by_cell, timezone="Europe/London") == expected


async def test_absolute_time_format_ignores_timezone():
    for cell, time_format in [(T0, "%s"), ("2023-11-14T22:13:20Z", "%Y-%m-%dT%H:%M:%SZ")]:
        assert await read_times(cell, time_format=time_format, timezone="Asia/Tokyo") == [T0 * 1000]


@pytest.mark.parametrize("rows_per_frame", [1, 100])
async def test_date_order_is_detected_from_whole_column(monkeypatch, caplog, rows_per_frame):
    """An ambiguous or inconsistent column is an error, and `time_format` sets the order explicitly."""
    monkeypatch.setattr(tables, "ROWS_PER_FRAME", rows_per_frame)
    december_1 = parse_time("2010-12-01")
    january_12 = parse_time("2010-01-12")
    assert (await read_times("12/1/2010", "2010-01-01", "12/13/2010"))[0] == december_1
    assert (await read_times("2010-01-01", "12/1/2010", "13/12/2010"))[1] == january_12
    assert "time from date (day-first)" in caplog.text
    assert await read_times("1/1/2010") == [parse_time("2010-01-01")]

    for ambiguous_cells in (["12/1/2010 8:26"], ["01.12.2010", "02.12.2010"], ["13/12/10"]):
        with pytest.raises(InputError, match=r"line 2.*--time-format day-first"):
            await read_times(*ambiguous_cells)
    with pytest.raises(InputError, match="both orders"):
        await read_times("13/1/2010", "1/2/2010", "1/13/2010")

    expected_by_format = {
        "month-first": december_1,
        "day-first": january_12,
        "%m/%d/%Y": december_1,
        "%d/%m/%Y %H:%M": january_12,
    }
    for time_format, expected in expected_by_format.items():
        assert await read_times("12/1/2010", time_format=time_format) == [expected]
    assert await read_times("10/12/01", time_format="%y/%m/%d") == [december_1]
    assert await read_times("40513.5", time_format="excel") == [parse_time("2010-12-01T12:00")]


@pytest.mark.parametrize("cell", ["40513", "40513.35", "2027"])
async def test_small_number_is_not_unix_time(cell, caplog):
    """A spreadsheet's serial date or a bare year must not become a launch time in 1970."""
    with pytest.raises(InputError):
        await read_content(f"item_id,launched_at\n1,{cell}\n", kind="items")
    assert "--time-format" in caplog.text


@settings(max_examples=60)
@given(st.lists(TIME_LIKE_TEXT | st.text(max_size=6), min_size=1, max_size=20))
def test_parser_accepts_arbitrary_text(cells):
    for time_format in (None, "excel", "%d/%m/%Y"):
        parser = TimestampParser("file", AppSettings(timezone="Europe/London", time_format=time_format))
        assert len(parser.parse(pl.Series(cells))) == len(cells)
