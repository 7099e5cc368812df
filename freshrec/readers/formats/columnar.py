"""Decodes Parquet files and xlsx workbooks."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import ParseError

import fastexcel
import polars as pl

from freshrec.errors import InputError
from freshrec.readers.column_roles import ColumnRoles, is_header
from freshrec.readers.formats.parquet_footer import read_column_sizes
from freshrec.readers.formats.tables import (
    BYTES_PER_FRAME,
    HEADER_SEARCH_LINES,
    LIST_SEPARATOR,
    ROWS_PER_FRAME,
    Table,
    score_header,
)
from freshrec.readers.formats.workbook_archive import load_workbook
from freshrec.readers.limits import (
    MAX_ROW_BYTES,
    build_row_size_error,
    check_column_count,
    check_decoded_size,
)
from freshrec.settings.readers import ReadingSettings
from streams.messages.record_batch import RecordKind

_PARQUET_ROWS_PER_READ = 20 * ROWS_PER_FRAME
# Replaces a number that has lost digits. Id validation rejects scientific notation as a rounded id.
_ROUNDED_ID_PLACEHOLDER = "9E+15"
_BEYOND_EXCEL_PRECISION_PATTERN = "^[0-9]{16,}$"  # Excel stores 15 significant digits.
# From these magnitudes on, a float cannot represent every integer.
_FLOAT32_EXACT_LIMIT = 2**24
_FLOAT64_EXACT_LIMIT = 2**53
_NUMBER_BYTES = 8  # the size at which a cell that is not text counts
_MAX_ERROR_LENGTH = 200
_READ_ERRORS = (
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
    fastexcel.FastExcelError,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ParseError,
    RuntimeError,  # an encrypted ZIP member
    ValueError,
)

ProgressCallback = Callable[[float], None]  # Receives the fraction of rows read, from 0 to 1.


def read_parquet_table(name: str, path: Path, on_progress: ProgressCallback) -> Table:
    """Return the table of the Parquet file at `path`. `name` identifies it in messages."""
    with _translate_read_errors(name, "Parquet file"):
        scan = pl.scan_parquet(path, glob=False, hive_partitioning=False)
        schema = scan.collect_schema()
        check_column_count(name, len(schema))
        row_count = scan.select(pl.len()).collect().item()
        column_sizes = read_column_sizes(path)
    header = schema.names()

    def read_frames(roles: ColumnRoles) -> Iterator[pl.DataFrame]:
        decoded_bytes = sum(column_sizes[header[column_index]] for column_index in roles.values())
        check_decoded_size(name, decoded_bytes, path.stat().st_size)
        columns = {role: pl.nth(column_index) for role, column_index in roles.items()}
        for start in range(0, row_count, _PARQUET_ROWS_PER_READ):
            with _translate_read_errors(name, "Parquet file"):
                rows = scan.slice(start, _PARQUET_ROWS_PER_READ).select(**columns).collect()
                line_numbers = pl.int_range(start + 1, start + 1 + len(rows), eager=True)
                yield from _split_into_frames(name, rows, line_numbers, row_count, on_progress)

    return Table(name, header, read_frames)


def read_workbook_tables(
    name: str,
    path: Path,
    kind: RecordKind,
    settings: ReadingSettings,
    on_progress: ProgressCallback,
    write_line: Callable[[str], None],
) -> Iterator[Table]:
    """Yield a table for each sheet of the xlsx file at `path` that has the columns required for `kind`.

    The other sheets are reported through `write_line`. If no sheet has the columns, the one with the highest
    header score is yielded, so that the caller's error names the missing column.
    """
    with _translate_read_errors(name, "xlsx workbook"):
        content, row_numbers = load_workbook(name, path)
        workbook = fastexcel.read_excel(content)
    del content  # fastexcel has its own copy.

    def read_frames(
        sheet_name: str, sheet: pl.DataFrame, header_line_number: int, roles: ColumnRoles
    ) -> Iterator[pl.DataFrame]:
        text_columns = {role: pl.nth(column_index).cast(pl.String) for role, column_index in roles.items()}
        rows = sheet.slice(header_line_number).select(**text_columns)
        for role in ("user", "item"):
            if role not in roles or not rows[role].str.contains(_BEYOND_EXCEL_PRECISION_PATTERN).any():
                continue
            # A long id is intact if it is stored as text, and rounded if it is stored as a number.
            typed_sheet = workbook.load_sheet(
                sheet_name, header_row=None, skip_rows=header_line_number, schema_sample_rows=None
            ).to_polars()
            if typed_sheet.width == sheet.width and typed_sheet.dtypes[roles[role]].is_float():
                rows = rows.with_columns(
                    pl.col(role).str.replace(_BEYOND_EXCEL_PRECISION_PATTERN, _ROUNDED_ID_PLACEHOLDER)
                )
        line_numbers = pl.Series(row_numbers.get(sheet_name, range(1, len(sheet) + 1)), dtype=pl.Int64)
        data_line_numbers = line_numbers.slice(header_line_number, len(rows))
        return _split_into_frames(name, rows, data_line_numbers, line_numbers[-1], on_progress)

    compute_score = partial(score_header, kind, settings=settings)
    incomplete_tables: list[Table] = []
    has_complete_table = False
    for sheet_name in workbook.sheet_names:
        with _translate_read_errors(name, "xlsx workbook"):
            sheet = workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes="string").to_polars()
        leading_rows = [[cell or "" for cell in row] for row in sheet.head(HEADER_SEARCH_LINES).rows()]
        header_candidates = leading_rows or [[]]
        header = max(header_candidates, key=compute_score)
        header_line_number = header_candidates.index(header) + 1
        table_name = f"{name}, sheet {sheet_name}" if len(workbook.sheet_names) > 1 else name
        if is_header(kind, header, settings):
            has_complete_table = True
            yield Table(table_name, header, partial(read_frames, sheet_name, sheet, header_line_number))
        else:  # Its rows are never read, so the sheet is not kept.
            incomplete_tables.append(Table(table_name, header, lambda _: iter(())))

    if has_complete_table:
        for table in incomplete_tables:
            write_line(f"Left out {table.name}, which lacks a column.")
    elif incomplete_tables:
        yield max(incomplete_tables, key=lambda table: compute_score(table.header))


def _cast_to_text(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return `column`, whose type is `dtype`, as strings. A struct becomes null."""
    if isinstance(dtype, pl.List):
        return column.cast(pl.List(pl.String)).list.join(LIST_SEPARATOR)
    if isinstance(dtype, pl.Struct):
        return pl.lit(None, pl.String)
    if isinstance(dtype, pl.Decimal):
        return column.cast(pl.String).str.replace(r"\.0*$", "")
    if dtype == pl.Binary:
        return column.cast(pl.String, strict=False).fill_null(column.bin.encode("hex"))
    if dtype.is_float():
        exact_limit = _FLOAT32_EXACT_LIMIT if dtype == pl.Float32 else _FLOAT64_EXACT_LIMIT
        is_exact = column.abs() < exact_limit
        return (
            pl.when(is_exact | column.is_nan())
            .then(column.cast(pl.String))
            .when(column.is_not_null())
            .then(pl.lit(_ROUNDED_ID_PLACEHOLDER))
        )
    return column.cast(pl.String)


def _count_bytes(column: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Return the size of each cell of `column`, whose type is `dtype`, without copying any text."""
    if isinstance(dtype, pl.List):
        return column.list.eval(_count_bytes(pl.element(), dtype.inner)).list.sum()  # type: ignore[arg-type]
    if dtype == pl.String:
        return column.str.len_bytes().cast(pl.Int64)
    if dtype == pl.Binary:
        return column.bin.size().cast(pl.Int64)
    if isinstance(dtype, pl.Categorical | pl.Enum):
        return column.cat.len_bytes().cast(pl.Int64)
    return column.is_not_null().cast(pl.Int64) * _NUMBER_BYTES


def _split_into_frames(
    name: str, rows: pl.DataFrame, line_numbers: pl.Series, line_count: int, on_progress: ProgressCallback
) -> Iterator[pl.DataFrame]:
    """Yield `rows` of the file `name` as frames in the layout of `Table`. Progress is out of `line_count`.

    Cells may share one dictionary entry until they are processed, so frames are also limited in size.
    """
    cell_sizes = [_count_bytes(pl.col(role), dtype) for role, dtype in rows.schema.items()]
    row_sizes = rows.select(pl.sum_horizontal(cell_sizes)).to_series()
    if len(long_rows := (row_sizes > MAX_ROW_BYTES).arg_true()):
        raise build_row_size_error(name, line_numbers[long_rows[0]])
    end_offsets = row_sizes.cum_sum()
    text_columns = {role: _cast_to_text(pl.col(role), dtype) for role, dtype in rows.schema.items()}
    start = 0
    while start < len(rows):
        end = min(start + ROWS_PER_FRAME, end_offsets.search_sorted(end_offsets[start] + BYTES_PER_FRAME))
        frame = rows[start:end].with_columns(
            **text_columns, line_number=line_numbers[start:end], parse_error=pl.lit(None, pl.String)
        )
        on_progress(line_numbers[end - 1] / line_count)
        yield frame
        start = end


@contextmanager
def _translate_read_errors(name: str, format_name: str) -> Iterator[None]:
    """Re-raise an error from a decoder as a one-line `InputError`."""
    try:
        yield
    except _READ_ERRORS as error:
        summary = str(error).partition("\n")[0][:_MAX_ERROR_LENGTH]
        raise InputError(f"{name} cannot be read as a whole {format_name}: {summary}") from None
