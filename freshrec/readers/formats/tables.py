"""The format-independent types that every decoder returns, and helpers that build them."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import polars as pl

from freshrec.readers.column_roles import ColumnRoles, HeaderScore, compute_header_score
from freshrec.readers.formats.text_lines import TextLines
from freshrec.readers.limits import MAX_ROW_BYTES, build_row_size_error
from freshrec.readers.reader_thread import start_reader_thread
from freshrec.settings.readers import ReadingSettings
from streams.messages.record_batch import RecordKind

ROWS_PER_FRAME = 25_000
BYTES_PER_FRAME = 16_000_000  # A frame of long rows ends with the row that exceeds this.
HEADER_SEARCH_LINES = 20  # The header must be among this many leading lines.
LIST_SEPARATOR = "\x1f"  # joins the elements of a JSON array or a Parquet list in one cell
REPLACEMENT_CHARACTER = "\ufffd"  # what decoding substitutes for a byte that is not valid UTF-8

_CELLS_PER_FRAME = 2_000_000
_MAX_COLUMN_NAME_LENGTH = 1000
_POLL_INTERVAL_SECONDS = 0.01
_BACKPRESSURE_SLEEP_SECONDS = 0.005

LineReader = Callable[[], TextLines]  # Reads a file's lines from its start.
FrameReader = Callable[[], Iterator[pl.DataFrame]]  # Reads a table's frames from its start.


class Table(NamedTuple):
    """A header, and rows of text cells that are read on demand.

    Each frame from `read_frames` has one string column per requested role, `line_number` (1-based), and
    `parse_error`, which is null unless the row could not be split into cells.
    """

    name: str  # the file or sheet, for messages
    header: Sequence[str]
    read_frames: Callable[[ColumnRoles], Iterator[pl.DataFrame]]
    is_rereadable: bool = True  # False for a pipe, for which `read_frames` may be called only once


class JsonRecords(NamedTuple):
    """JSON Lines that bypass table interpretation."""

    name: str
    chunks: Iterator[list[tuple[int, bytes]]]  # (line number, record) pairs
    needs_order_mapping: bool  # True for a shop's own order documents, False for freshrec's event schema


def build_frame(
    line_numbers: Sequence[int],
    cells_by_role: Mapping[str, Sequence[str | None]],
    parse_errors: Sequence[str | None] | None,
) -> pl.DataFrame:
    """Return a frame in the layout of `Table`. `parse_errors` may be None if every row was parsed."""
    frame = pl.DataFrame(cells_by_role, dict.fromkeys(cells_by_role, pl.String))
    parse_error = pl.Series(parse_errors, dtype=pl.String) if parse_errors else pl.lit(None, pl.String)
    return frame.with_columns(line_number=pl.Series(line_numbers, dtype=pl.Int64), parse_error=parse_error)


def score_header(kind: RecordKind, cells: Sequence[str], settings: ReadingSettings) -> HeaderScore:
    """Return `compute_header_score` of a candidate header's `cells`, without the repeated and long ones."""
    names = [cell for cell in dict.fromkeys(cells) if len(cell) <= _MAX_COLUMN_NAME_LENGTH]
    return compute_header_score(kind, names, settings)


def split_large_frames(name: str, frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield `frames` of the table `name` in parts of about BYTES_PER_FRAME, without splitting a line's rows.

    Cells that were repeated for each item of a line or an order share memory only until they are processed.
    """
    row_size = pl.sum_horizontal(pl.col(pl.String).str.len_bytes().cast(pl.Int64))
    for frame in frames:
        if frame.select(row_size.sum()).item() <= MAX_ROW_BYTES:
            yield frame
            continue
        sizes = frame.select("line_number", size=row_size).group_by("line_number", maintain_order=True)
        lines = sizes.agg(pl.col("size").sum(), row_count=pl.len())
        if len(long_lines := lines.filter(pl.col("size") > MAX_ROW_BYTES)):
            raise build_row_size_error(name, long_lines["line_number"][0])
        parts = lines.group_by(part=pl.col("size").cum_sum() // BYTES_PER_FRAME, maintain_order=True)
        start = 0
        for length in parts.agg(pl.col("row_count").sum())["row_count"]:
            yield frame.slice(start, length)
            start += length


def split_into_chunks[Row](
    rows: Iterator[Row], lines: TextLines, *, is_live: bool, cells_per_row: int = 1
) -> Iterator[list[Row]]:
    """Yield `rows`, which are parsed from `lines`, in non-empty lists of limited length and size.

    If `is_live`, a list has only the rows received so far. `cells_per_row` is the width of the frames.
    """
    max_row_count = min(ROWS_PER_FRAME, _CELLS_PER_FRAME // cells_per_row)
    if is_live:
        yield from _read_available_rows(rows, lines, max_row_count)
        return
    while True:
        chunk = []
        end_byte_count = lines.byte_count + BYTES_PER_FRAME
        for row in islice(rows, max_row_count):
            chunk.append(row)
            if lines.byte_count > end_byte_count:
                break
        if not chunk:
            return
        yield chunk


def _read_available_rows[Row](
    rows: Iterator[Row], lines: TextLines, max_row_count: int
) -> Iterator[list[Row]]:
    """Buffer `rows` in a background thread, and yield the buffer's contents at each poll."""
    buffer: deque[Row] = deque()
    outcome: list[Exception | None] = []  # the argument of `on_finish`
    end_byte_count = BYTES_PER_FRAME

    def buffer_row(row: Row) -> None:
        buffer.append(row)
        while len(buffer) > max_row_count or (lines.byte_count > end_byte_count and buffer):
            time.sleep(_BACKPRESSURE_SLEEP_SECONDS)

    thread = start_reader_thread(rows, on_element=buffer_row, on_finish=outcome.append)
    while thread.is_alive() or buffer:
        thread.join(_POLL_INTERVAL_SECONDS)
        if buffer:
            chunk = [buffer.popleft() for _ in range(len(buffer))]
            end_byte_count = lines.byte_count + BYTES_PER_FRAME
            yield chunk
    if outcome and outcome[0] is not None:
        raise outcome[0]
