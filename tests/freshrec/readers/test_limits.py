"""Input over a limit is refused with a clear error, and input below it is read in frames of bounded size."""

import gzip
import io
import json
import os
import random
import re
import threading
import zipfile
from contextlib import suppress
from pathlib import Path

import polars as pl
import pytest
import xlsxwriter

from freshrec.errors import InputError
from freshrec.readers import limits
from freshrec.readers.formats.sheet_grid import estimate_area, read_grid
from freshrec.readers.formats.tables import BYTES_PER_FRAME, split_large_frames
from freshrec.readers.limits import MAX_COLUMNS, MAX_ROW_BYTES
from freshrec.readers.source import Source
from freshrec.settings.app import AppSettings
from tests.support.input_files import CLEAN_CSV, CLEAN_EVENTS, read_content, read_file
from tests.support.pipeline_harness import T0

HEADER = "user_id,item_id,timestamp\n"
CLEAN_ROWS = [["user_id", "item_id", "timestamp"], ["Zoë", "007", T0], ["17850", "x", T0]]
JSON_LINE = json.dumps({"user_id": "a", "item_id": "x", "timestamp": T0}) + "\n"
SHEET_PART = "xl/worksheets/sheet1.xml"
ROW_SIZE_ERROR = "row of over 8,000,000 bytes"


@pytest.fixture
def small_decoded_size_limit(monkeypatch):
    monkeypatch.setattr(limits, "_BASE_DECODED_BYTES", 1_000_000)


@pytest.fixture(params=["file", "gzip", "pipe"])
def write_input(request):
    """Return a function that writes text as the fixture's kind of input, and returns its path."""

    def write_to_pipe(content):
        with suppress(BrokenPipeError):
            Path("input").write_bytes(content)

    def write_text(text):
        content = text.encode()
        if request.param == "pipe":
            os.mkfifo("input")
            threading.Thread(target=write_to_pipe, args=[content], daemon=True).start()
        else:
            Path("input").write_bytes(gzip.compress(content, 1) if request.param == "gzip" else content)
        return Path("input")

    return write_text


def build_workbook(rows=CLEAN_ROWS, extra_cells=()):
    """Return an xlsx file with `rows` from A1 on, and `extra_cells`, each a row, a column and a value."""
    output = io.BytesIO()
    with xlsxwriter.Workbook(output) as workbook:
        worksheet = workbook.add_worksheet()
        for row_index, row in enumerate(rows):
            worksheet.write_row(row_index, 0, row)
        for cell in extra_cells:
            worksheet.write(*cell)
    return output.getvalue()


def replace_in_part(content, part_name, pattern, replacement):
    """Return the archive `content` with the regular expression `pattern` replaced in `part_name`."""
    output = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            part = old.read(name)
            new.writestr(name, re.sub(pattern, replacement, part) if name == part_name else part)
    return output.getvalue()


def read_frame_lengths(path):
    """Return the row count of each frame of the first three columns of the table at `path`."""
    return [
        len(frame)
        for table in Source(path, "purchases").read_contents(AppSettings(), print)
        for frame in table.read_frames({"user": 0, "item": 1, "time": 2})
    ]


@pytest.mark.parametrize(
    ("prefix", "repeated_text", "line_number"),
    [
        ("", "a", 1),
        (CLEAN_CSV, ",", 4),
        (CLEAN_CSV.replace("\n", "\r"), ",", 4),
        (JSON_LINE, " ", 2),
        (HEADER, f'"{"a" * 1000}\n",', r"\d+"),
    ],
    ids=["header", "commas", "carriage_returns", "json", "multiline"],
)
async def test_long_row_is_refused(write_input, prefix, repeated_text, line_number):
    path = write_input(prefix + repeated_text * (9_000_000 // len(repeated_text)))
    with pytest.raises(InputError, match=f"{ROW_SIZE_ERROR}.* line {line_number}\\."):
        await read_file(path)


@pytest.mark.parametrize("is_json", [False, True])
def test_long_rows_give_short_frames(write_input, is_json):
    long_id = "a" * 500_000
    line = json.dumps({"customer": long_id, "sku": "x", "date": T0}) if is_json else f"{long_id},x,{T0}"
    frame_lengths = read_frame_lengths(write_input(("" if is_json else HEADER) + f"{line}\n" * 50))
    assert sum(frame_lengths) == 50
    assert max(frame_lengths) * len(long_id) <= BYTES_PER_FRAME + 2 * len(long_id)


async def test_too_many_columns_are_refused():
    names = [f"c{index}" for index in range(MAX_COLUMNS)]
    with pytest.raises(InputError, match="over 16,384 columns"):
        await read_content(",".join([*names, HEADER]))
    with pytest.raises(InputError, match="over 16,384 columns"):
        await read_content(json.dumps(dict.fromkeys([*names, "customer"])))
    pl.DataFrame(schema=dict.fromkeys([*names, "customer"], pl.Int8)).write_parquet("file")
    with pytest.raises(InputError, match="over 16,384 columns"):
        await read_file("file")


async def test_widest_header_is_read():
    content = CLEAN_CSV.replace("timestamp", "timestamp" + "," * (MAX_COLUMNS - 3))
    assert await read_content(content) == CLEAN_EVENTS


async def test_cell_repeated_for_each_item_counts_towards_row_size():
    record = {"customer": "a" * 100_000, "skus": ["x"] * 100, "date": T0}
    with pytest.raises(InputError, match=ROW_SIZE_ERROR):
        await read_content(json.dumps(record))


def test_large_frame_is_split_between_lines():
    frame = pl.DataFrame({"line_number": [index // 3 for index in range(60)], "user": "a" * 1_000_000})
    parts = list(split_large_frames("file", iter([frame])))
    assert pl.concat(parts).equals(frame)
    assert [len(part) for part in parts] == [15, 15, 15, 15]


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (b"^$", b""),
        (rb'<dimension ref="[^"]*"', b'<dimension ref="A1"'),
        (rb'<c r="(\w+)"([^>]*)>', rb"<c\2 r='\1'>"),
        (rb' r="[A-C]?[1-3]"', b""),
        (rb"<(/?)(c|row|v)\b", rb"<\1x:\2"),
        (rb'<row r="1048576"', b'<row r="4"'),
    ],
    ids=["canonical", "wrong_dimension", "other_syntax", "no_references", "prefixed", "wrong_row"],
)
async def test_xlsx_with_far_cell_is_read(pattern, replacement, caplog):
    content = build_workbook(extra_cells=[(500_000, 0, "incomplete"), (1_048_575, 16_383, "stray")])
    assert await read_content(replace_in_part(content, SHEET_PART, pattern, replacement)) == CLEAN_EVENTS
    assert "line 500001" in caplog.text


async def test_xlsx_with_only_far_cells_lacks_columns():
    with pytest.raises(InputError, match="no header row"):
        await read_content(build_workbook([], [(0, 0, "a"), (1_048_575, 16_383, "b")]))


async def test_xlsx_with_diagonal_cells_is_refused():
    content = build_workbook(extra_cells=[(index, index, 1) for index in range(3, 4000)])
    with pytest.raises(InputError, match="4,000 rows and 4,000 columns, over the limit"):
        await read_content(content)


def test_estimated_area_bounds_area():
    generator = random.Random(0)
    for _ in range(50):
        rows = [int(2 ** generator.uniform(4, 20)) for _ in range(3)]
        columns = [xlsxwriter.utility.xl_col_to_name(int(2 ** generator.uniform(0, 14)) - 1) for _ in rows]
        xml = "".join(f'<c r="{column}{row}"><v>1</v></c>' for column, row in zip(columns, rows, strict=True))
        area = read_grid(xml.encode()).area
        assert area <= estimate_area(xml.encode()) <= 4 * area


@pytest.mark.usefixtures("small_decoded_size_limit")
@pytest.mark.parametrize(
    "part_name", [SHEET_PART, "xl/sharedStrings.xml", "xl/styles.xml", "xl/workbook.xml"]
)
async def test_xlsx_zip_bomb_is_refused(part_name):
    with pytest.raises(InputError, match="expands to"):
        await read_content(replace_in_part(build_workbook(), part_name, rb"\Z", b" " * 5_000_000))


@pytest.mark.usefixtures("small_decoded_size_limit")
async def test_xlsx_shared_strings_count_towards_decoded_size():
    long_text = "a" * 30_000
    with pytest.raises(InputError, match="expands to"):
        await read_content(build_workbook(CLEAN_ROWS + [[long_text]] * 200))
    content = build_workbook(CLEAN_ROWS + [[None, None, None, 1]] * 200, [(1, 3, long_text)])
    assert await read_content(content) == CLEAN_EVENTS

    content = replace_in_part(content, "xl/sharedStrings.xml", rb'uniqueCount="', b'uniqueCount="4000000000')
    with pytest.raises(InputError, match="expands to"):
        await read_content(content)


@pytest.mark.usefixtures("small_decoded_size_limit")
@pytest.mark.parametrize("value", ["a" * 5_000_000, [1] * 500_000], ids=["text", "list"])
async def test_parquet_decoded_size_is_limited_for_used_columns(value):
    frame = pl.DataFrame({"user_id": ["Zoë"], "item_id": ["007"], "timestamp": [T0], "notes": [value]})
    frame.write_parquet("file", statistics=False)
    assert await read_file("file") == CLEAN_EVENTS[:1]
    frame.with_columns(item_id="notes").write_parquet("file", statistics=False)
    with pytest.raises(InputError, match="expands to"):
        await read_file("file")


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
async def test_parquet_row_size_is_limited(dtype):
    long_id = "a" * 500_000
    frame = pl.DataFrame({"user_id": pl.Series([long_id] * 50, dtype=dtype), "item_id": "x", "timestamp": T0})
    frame.write_parquet("file", statistics=False)
    assert read_frame_lengths(Path("file")) == [32, 18]

    item_ids = pl.Series([[long_id] * (MAX_ROW_BYTES // len(long_id) + 1)], dtype=pl.List(dtype))
    frame.head(1).with_columns(item_id=item_ids).write_parquet("file", statistics=False)
    with pytest.raises(InputError, match=ROW_SIZE_ERROR):
        await read_file("file")
