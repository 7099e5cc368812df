"""Validates the rows of an items table, and converts them to item records."""

import polars as pl

from freshrec.readers.interpretation.cells import (
    add_missing_columns,
    encode_records,
    find_id_error,
    has_invalid_utf8,
    normalize_id,
    parse_categories,
    parse_cells,
)
from freshrec.readers.interpretation.timestamps import INVALID_TIME_REASON, TimestampParser
from streams.messages.field_values import parse_boolean

_TIME_ROLES = ("launched_at", "time")
_BOOLEAN_ROLES = ("available", "recommendable")
_TEXT_ROLES = ("title", "categories")


class ItemInterpreter:
    """Converts the frames of an items table to item records."""

    def __init__(self, timestamp_parser: TimestampParser) -> None:
        self._timestamp_parser = timestamp_parser

    def interpret_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` with parsed columns, `skip_reason` (null for a usable row) and `warning` added."""
        frame = add_missing_columns(frame, (*_TIME_ROLES, *_BOOLEAN_ROLES, *_TEXT_ROLES))
        frame = frame.with_columns(
            *(self._timestamp_parser.parse(frame[role]).alias(f"parsed_{role}") for role in _TIME_ROLES),
            *(
                parse_cells(frame[role], parse_boolean, pl.Boolean).alias(f"parsed_{role}")
                for role in _BOOLEAN_ROLES
            ),
        )
        skip_reason = pl.coalesce(
            "parse_error",
            pl.when(pl.col("item").is_null()).then(pl.lit("no item")),
            find_id_error(pl.col("item")),
            pl.when(_has_unparsed_value(_TIME_ROLES)).then(pl.lit(INVALID_TIME_REASON)),
            pl.when(_has_unparsed_value(_BOOLEAN_ROLES)).then(
                pl.lit("available or recommendable is not yes or no")
            ),
        )
        warning = pl.when(pl.any_horizontal(has_invalid_utf8(pl.col(_TEXT_ROLES)))).then(
            pl.lit("letters that are not UTF-8 text; save the file as CSV UTF-8")
        )
        return frame.with_columns(skip_reason=skip_reason, warning=warning)

    def build_records(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return `line_number` and the JSON `record` of each usable row in the `rows` of `interpret_rows`."""
        items = rows.filter(pl.col("skip_reason").is_null()).select(
            "line_number",
            item_id=normalize_id(pl.col("item")),
            # ISO 8601 text, because the event parser would read milliseconds before 1973 as seconds.
            launched_at=pl.from_epoch("parsed_launched_at", "ms").dt.to_string("%Y-%m-%dT%H:%M:%S%.3f"),
            timestamp="parsed_time",
            title=pl.col("title").str.normalize("NFC"),
            categories=parse_categories(pl.col("categories")),
            available="parsed_available",
            recommendable="parsed_recommendable",
        )
        return encode_records(items)

    def drain_item_metadata(self) -> pl.DataFrame | None:
        """Return None: the records from `build_records` already hold the item metadata."""
        return None


def _has_unparsed_value(roles: tuple[str, ...]) -> pl.Expr:
    """Return whether a row has a cell in one of `roles` that is not null and could not be parsed."""
    return pl.any_horizontal(
        pl.col(role).is_not_null() & pl.col(f"parsed_{role}").is_null() for role in roles
    )
