"""Polars expressions that normalize and parse text cells."""

from collections.abc import Callable

import polars as pl

from freshrec.readers.formats.tables import LIST_SEPARATOR, REPLACEMENT_CHARACTER
from streams.messages.field_values import NULL_MARKERS

_SCIENTIFIC_NOTATION_PATTERN = r"^[0-9]([.,][0-9]+)?[eE]\+[0-9]+$"


def normalize_cells(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with whitespace trimmed, null markers replaced by null, and empty rows dropped."""
    cells = pl.exclude("line_number", "parse_error")
    trimmed = frame.with_columns(
        cells.str.replace_all("\u00a0", " ", literal=True).str.strip_chars(" \t\r\n\0")
    )
    normalized = trimmed.with_columns(
        pl.when(~cells.str.to_lowercase().is_in(list(NULL_MARKERS))).then(cells)
    )
    return normalized.filter(pl.any_horizontal(pl.exclude("line_number").is_not_null()))


def add_missing_columns(frame: pl.DataFrame, roles: tuple[str, ...]) -> pl.DataFrame:
    """Return `frame` with a null string column for each of `roles` that it lacks."""
    return frame.with_columns(
        pl.lit(None, pl.String).alias(role) for role in roles if role not in frame.columns
    )


def normalize_id(cell: pl.Expr) -> pl.Expr:
    """Return `cell` in Unicode NFC, without the ".0" of an integer that was exported as a float."""
    return cell.str.replace(r"^([0-9]+)[.,]0$", "${1}").str.normalize("NFC")


def find_id_error(cell: pl.Expr) -> pl.Expr:
    """Return the reason why `cell` is not a usable id, or null if it is one."""
    return (
        pl.when(cell.str.contains(_SCIENTIFIC_NOTATION_PATTERN))
        .then(pl.lit("a spreadsheet has rounded the id; export it again with that column as text"))
        .when(has_invalid_utf8(cell))
        .then(pl.lit("the id is not UTF-8 text; save the file as CSV UTF-8"))
    )


def has_invalid_utf8(cell: pl.Expr) -> pl.Expr:
    """Return whether `cell` was decoded from bytes that are not valid UTF-8."""
    return cell.str.contains(REPLACEMENT_CHARACTER, literal=True)


def parse_cells(cells: pl.Series, parse_text: Callable[[str], object], dtype: type[pl.DataType]) -> pl.Series:
    """Return `parse_text` of each non-null value in `cells`, as `dtype`. Equal texts are parsed once."""
    texts = cells.drop_nulls().unique()
    if texts.is_empty():
        return pl.repeat(None, len(cells), dtype=dtype, eager=True)
    values = pl.Series(list(map(parse_text, texts.to_list())), dtype=dtype)
    return cells.replace_strict(texts, values, default=None, return_dtype=dtype)


def parse_categories(cell: pl.Expr) -> pl.Expr:
    """Split `cell` at "|" and `LIST_SEPARATOR` into a list of trimmed, non-empty names."""
    names = (
        cell.str.normalize("NFC")
        .str.replace_all(LIST_SEPARATOR, "|")
        .str.split("|")
        .list.eval(pl.element().str.strip_chars())
    )
    return names.list.filter(pl.element() != "")


def encode_records(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `line_number`, and the other columns of `frame` as one JSON-encoded binary column, `record`."""
    record = pl.struct(pl.exclude("line_number")).struct.json_encode().cast(pl.Binary)
    return frame.select("line_number", record=record)
