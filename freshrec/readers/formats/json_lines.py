"""Decodes JSON Lines: native events and order documents pass through, and other objects become a table."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import polars as pl

from freshrec.errors import InputError
from freshrec.readers.column_roles import ColumnRoles, find_candidate_names, is_header
from freshrec.readers.formats.tables import (
    LIST_SEPARATOR,
    REPLACEMENT_CHARACTER,
    JsonRecords,
    LineReader,
    Table,
    build_frame,
    split_into_chunks,
)
from freshrec.readers.formats.text_lines import TextLines
from freshrec.readers.limits import check_column_count
from freshrec.settings.app import AppSettings
from streams.messages.field_aliases import ITEM_ALIASES, PURCHASE_ALIASES
from streams.messages.record_batch import RecordKind
from streams.messages.schemas import MAX_NESTING, ItemMessage, PurchaseMessage
from streams.messages.timestamps import parse_time
from streams.serialization.nesting import check_nesting
from streams.serialization.order_mapper import decode_object

_SAMPLE_SIZE = 1000  # the number of leading lines from which the schema is inferred
_NOT_AN_OBJECT_REASON = f"not a JSON object in UTF-8, of up to {MAX_NESTING} levels"
_REPLACEMENT_BYTES = REPLACEMENT_CHARACTER.encode()
_INVALID_UTF8_BYTE = b"\xff"
_NATIVE_FIELDS = {"purchases": PurchaseMessage.__struct_fields__, "items": ItemMessage.__struct_fields__}

_JsonObject = dict[str, Any]
_LineChunk = list[tuple[int, str]]  # (line number, line) pairs


def read_json_lines(
    name: str,
    kind: RecordKind,
    lines: TextLines,
    reread_lines: LineReader | None,
    settings: AppSettings,
) -> Table | JsonRecords:
    """Infer the schema from the first of `lines`, and return them as raw records or as a table.

    `reread_lines` restarts from the first line. It is None for a pipe.
    """
    is_live = reread_lines is None
    remaining_chunks = _split_lines_into_chunks(lines, is_live=is_live)
    first_chunk = next(remaining_chunks)
    chunks = chain([first_chunk], remaining_chunks)
    parsed_lines = (_parse_object(line) for _, line in first_chunk[:_SAMPLE_SIZE])
    sample = [record for record in parsed_lines if record is not None]
    header = list(dict.fromkeys(chain.from_iterable(sample)))
    check_column_count(name, len(header))

    is_native = not sample or _has_native_schema(kind, header, sample, settings)
    if is_native or (kind == "purchases" and settings.user_path):
        return JsonRecords(name, map(_encode_lines, chunks), needs_order_mapping=not is_native)
    _check_columns_are_flat(name, kind, header, sample, settings)

    def read_frames(roles: ColumnRoles) -> Iterator[pl.DataFrame]:
        for chunk in _split_lines_into_chunks(reread_lines(), is_live=False) if reread_lines else chunks:
            yield _convert_lines_to_frame(chunk, header, roles)

    return Table(name, header, read_frames, is_rereadable=not is_live)


def _split_lines_into_chunks(lines: TextLines, *, is_live: bool) -> Iterator[_LineChunk]:
    """Number `lines` from 1, drop the blank ones, and group the rest into chunks."""
    numbered_lines = ((line_number, line) for line_number, line in enumerate(lines, 1) if line.strip())
    return split_into_chunks(numbered_lines, lines, is_live=is_live)


def _encode_lines(chunk: _LineChunk) -> list[tuple[int, bytes]]:
    """Encode `chunk` as UTF-8. U+FFFD becomes an invalid byte again, so that the parser rejects its line."""
    return [
        (line_number, line.strip().encode().replace(_REPLACEMENT_BYTES, _INVALID_UTF8_BYTE))
        for line_number, line in chunk
    ]


def _convert_lines_to_frame(chunk: _LineChunk, header: list[str], roles: ColumnRoles) -> pl.DataFrame:
    records = [_parse_object(line) for _, line in chunk]
    cells_by_role = {
        role: [_format_cell(record.get(header[column_index])) if record else None for record in records]
        for role, column_index in roles.items()
    }
    if "item" in roles and header[roles["item"]] in ("item_id", "item_ids"):
        # Each record may use either field, or both.
        cells_by_role["item"] = [
            _format_cell([record.get("item_id"), record.get("item_ids")]) if record else None
            for record in records
        ]
    parse_errors = [_NOT_AN_OBJECT_REASON if record is None else None for record in records]
    return build_frame([line_number for line_number, _ in chunk], cells_by_role, parse_errors)


def _parse_object(line: str) -> _JsonObject | None:
    """Return the JSON object in `line`, or None if it is invalid, not an object or nested too deeply."""
    try:
        document = line.encode()
        check_nesting(document)
        return decode_object(document)
    except ValueError:
        return None


def _format_cell(value: Any) -> str | None:
    """Return a JSON `value` as cell text. An array is joined, and an object becomes None."""
    if isinstance(value, list):
        return LIST_SEPARATOR.join(filter(None, map(_format_cell, value)))
    if value is None or isinstance(value, dict):
        return None
    return str(value)


def _check_columns_are_flat(
    name: str, kind: RecordKind, header: list[str], sample: list[_JsonObject], settings: AppSettings
) -> None:
    """Raise `InputError` if an id column holds objects, or a missing column may be inside an object."""
    nested_keys = {key for record in sample for key, value in record.items() if _is_nested(value)}
    names_by_role = find_candidate_names(kind, header, settings)
    id_keys = {key for role in ("user", "item") for key in names_by_role.get(role, ())}
    if nested_keys & id_keys or (nested_keys and not is_header(kind, header, settings)):
        raise InputError(
            f"{name} holds nested JSON. Say where things are with --user-path, --item-path and --time-path."
        )


def _is_nested(value: Any) -> bool:
    if isinstance(value, list):
        return any(isinstance(element, dict) for element in value)
    return isinstance(value, dict)


def _has_native_schema(
    kind: RecordKind, header: list[str], sample: list[_JsonObject], settings: AppSettings
) -> bool:
    """Return True if `sample` has freshrec's id field, and nothing that needs table interpretation."""
    if kind == "items" and {"item_id", "attributes"} <= set(header):
        return True
    id_field = "user_id" if kind == "purchases" else "item_id"
    if id_field not in header:
        return False
    if kind == "purchases" and (settings.user_column or settings.item_column or settings.time_column):
        return False

    has_required_columns = is_header(kind, header, settings)
    ignored_roles = {"order"} if has_required_columns else {"order", "title", "categories"}
    if kind == "items" or not settings.user_path:  # The event parser interprets these roles.
        ignored_roles |= {*PURCHASE_ALIASES, *ITEM_ALIASES}
    for role, names in find_candidate_names(kind, header, settings).items():
        if role not in ignored_roles and any(name not in _NATIVE_FIELDS[kind] for name in names):
            return False
    if not has_required_columns:
        return True

    has_time_settings = settings.time_format or settings.timezone != "UTC"
    return not has_time_settings and not any(map(_has_spreadsheet_values, sample))


def _has_spreadsheet_values(record: _JsonObject) -> bool:
    """Return True if `record` has a time that `parse_time` rejects, or a float id."""
    try:
        for field in ("timestamp", "launched_at"):
            if time_value := record.get(field):
                parse_time(str(time_value))
    except ValueError:
        return True
    return any(isinstance(record.get(field), float) for field in ("user_id", "item_id"))
