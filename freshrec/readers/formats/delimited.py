"""Decodes CSV and TSV files.

The standard library's `csv` module splits the cells. Polars rejects a bare quote, as in `12" ruler`, and
DuckDB drops the rest of a file after an unclosed quote.
"""

import csv
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

import polars as pl

from freshrec.errors import InputError
from freshrec.readers.column_roles import ColumnRoles, HeaderScore, is_header
from freshrec.readers.formats.tables import (
    HEADER_SEARCH_LINES,
    LineReader,
    Table,
    build_frame,
    score_header,
    split_into_chunks,
)
from freshrec.readers.formats.text_lines import TextLines
from freshrec.readers.limits import MAX_COLUMNS, check_column_count
from freshrec.settings.readers import ReadingSettings
from streams.messages.record_batch import RecordKind
from streams.messages.schemas import MAX_RECORD_BYTES

_DELIMITERS = ",;\t|"
_EXTRA_CELLS_REASON = "more cells than the header; quote any that hold the separator"

csv.field_size_limit(MAX_RECORD_BYTES)


class _HeaderCandidate(NamedTuple):
    """One line, split at one delimiter."""

    line_number: int
    delimiter: str
    cells: list[str]
    score: HeaderScore


# The cell of each role, then the number of the row's first line, and its parse error or None.
_Row = tuple[Any, ...]


def read_delimited_table(
    name: str,
    kind: RecordKind,
    lines: TextLines,
    reread_lines: LineReader | None,
    settings: ReadingSettings,
) -> Table:
    """Detect the header and the delimiter in `lines`, and return the table of the rows below the header.

    `reread_lines` restarts from the first line. It is None for a pipe.
    """
    header = _find_header(name, kind, lines, settings)

    def read_frames(roles: ColumnRoles) -> Iterator[pl.DataFrame]:
        role_names = list(roles)
        data_lines = lines
        if reread_lines:
            data_lines = reread_lines()
            for _ in islice(data_lines, header.line_number):
                pass
        rows = _parse_rows(name, data_lines, header, list(roles.values()))
        for chunk in split_into_chunks(rows, data_lines, is_live=not reread_lines, cells_per_row=len(roles)):
            *columns, line_numbers, parse_errors = zip(*chunk, strict=True)
            cells_by_role = dict(zip(role_names, columns, strict=True))
            yield build_frame(line_numbers, cells_by_role, parse_errors if any(parse_errors) else None)

    return Table(name, header.cells, read_frames, is_rereadable=reread_lines is not None)


def _find_header(
    name: str, kind: RecordKind, lines: TextLines, settings: ReadingSettings
) -> _HeaderCandidate:
    """Consume up to `HEADER_SEARCH_LINES` of `lines`, and return the highest-scoring candidate."""

    def compute_sort_key(candidate: _HeaderCandidate) -> tuple[int, ...]:
        return *candidate.score, len(candidate.cells)

    candidates: list[_HeaderCandidate] = []
    max_cell_count = 0
    for line_number, line in enumerate(islice(lines, HEADER_SEARCH_LINES), 1):
        if "\0" in line and line_number == 1:
            raise InputError(f"{name} is not UTF-8 text. Save it as CSV UTF-8, or as xlsx.")
        splits = []
        for delimiter in _DELIMITERS:
            cells = _split_line(line, delimiter)
            max_cell_count = max(max_cell_count, len(cells))
            if len(cells) > MAX_COLUMNS:  # This is an error only if no other candidate is the header.
                cells = []
            splits.append(
                _HeaderCandidate(line_number, delimiter, cells, score_header(kind, cells, settings))
            )
        best_split = max(splits, key=compute_sort_key)
        candidates.append(best_split)
        # Require two roles: a title such as "Product" or "SKU: all" is not the header of the table below it.
        if best_split.score.role_count > 1 and is_header(kind, best_split.cells, settings):
            break
    header = max(candidates, key=compute_sort_key)
    if max_cell_count > MAX_COLUMNS and not is_header(kind, header.cells, settings):
        check_column_count(name, max_cell_count)
    return header


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:MAX_RECORD_BYTES]], delimiter=delimiter, skipinitialspace=True), [])


def _parse_rows(
    name: str, lines: TextLines, header: _HeaderCandidate, column_indexes: list[int]
) -> Iterator[_Row]:
    """Yield the rows of `lines`, which start below `header`, with only the cells at `column_indexes`."""
    # A TSV dump from a database has quotes inside its cells and none around them, so it is parsed leniently.
    is_tsv = header.delimiter == "\t"
    reader: Any = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=not is_tsv)
    select_cells = itemgetter(*column_indexes, -2, -1)
    column_count = len(header.cells)
    header_line_number = header.line_number
    first_line_number = header_line_number + 1
    lines.has_multiline_rows = True
    try:
        for row in reader:
            lines.row_byte_count = 0
            last_line_number = header_line_number + reader.line_num
            if is_tsv and last_line_number > first_line_number and any("\t" in cell for cell in row):
                raise csv.Error("a quote runs over several rows")
            if len(row) == column_count:
                row += (first_line_number, None)
                yield select_cells(row)
            else:
                cells = [row[index] if index < len(row) else "" for index in column_indexes]
                has_extra_cells = "".join(row[column_count:]).strip()
                yield *cells, first_line_number, _EXTRA_CELLS_REASON if has_extra_cells else None
            first_line_number = last_line_number + 1
    except csv.Error as error:
        raise InputError(
            f"{name} is not valid CSV from line {first_line_number} ({error}). Look for a stray quote."
        ) from None
