"""Reads the sizes of a Parquet file's columns from its footer, which Polars does not expose.

The footer is a `FileMetaData` struct in Thrift's compact protocol. Field ids are those of parquet.thrift.
"""

import io
from collections import Counter
from enum import IntEnum
from pathlib import Path
from typing import Any

_TRAILER_BYTES = 8  # the footer's length, and the magic number
_BYTES_PER_LIST_ELEMENT = 32  # the approximate memory of one decoded element
_LONG_LIST_MARKER = 15

_ROW_GROUPS_FIELD = 4  # of FileMetaData
_COLUMNS_FIELD = 1  # of RowGroup
_ROW_COUNT_FIELD = 3
_METADATA_FIELD = 3  # of ColumnChunk
_PATH_FIELD = 3  # of ColumnMetaData
_VALUE_COUNT_FIELD = 5
_UNCOMPRESSED_SIZE_FIELD = 6


class _ThriftType(IntEnum):
    TRUE = 1
    FALSE = 2
    BYTE = 3
    I16 = 4
    I32 = 5
    I64 = 6
    DOUBLE = 7
    BINARY = 8
    LIST = 9
    STRUCT = 12


def read_column_sizes(path: Path) -> Counter[str]:
    """Return, by top-level column name, the bytes of uncompressed pages and of decoded list elements.

    Raises `ValueError` if the footer of the file at `path` is malformed.
    """
    sizes: Counter[str] = Counter()
    try:
        with path.open("rb") as file:
            file.seek(-_TRAILER_BYTES, io.SEEK_END)
            footer_bytes = int.from_bytes(file.read(4), "little")
            file.seek(-_TRAILER_BYTES - footer_bytes, io.SEEK_END)
            metadata = _read_struct(io.BytesIO(file.read(footer_bytes)))
        for row_group in metadata[_ROW_GROUPS_FIELD]:
            for column_chunk in row_group[_COLUMNS_FIELD]:
                column = column_chunk[_METADATA_FIELD]
                element_count = max(column[_VALUE_COUNT_FIELD] - row_group[_ROW_COUNT_FIELD], 0)
                size = column[_UNCOMPRESSED_SIZE_FIELD] + element_count * _BYTES_PER_LIST_ELEMENT
                sizes[column[_PATH_FIELD][0].decode()] += size
    except (LookupError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError("its footer is malformed") from error
    return sizes


def _read_struct(stream: io.BytesIO) -> dict[int, Any]:
    """Return a struct's values by field id. Booleans, which the field's header encodes, are omitted."""
    fields = {}
    field_id = 0
    while header := stream.read(1)[0]:
        id_delta, value_type = divmod(header, 16)
        field_id = field_id + id_delta if id_delta else _read_value(stream, _ThriftType.I16)
        if value_type > _ThriftType.FALSE:
            fields[field_id] = _read_value(stream, value_type)
    return fields


def _read_value(stream: io.BytesIO, value_type: int) -> Any:
    match value_type:
        case _ThriftType.I64 | _ThriftType.I32 | _ThriftType.I16:
            zigzag = _read_varint(stream)
            return (zigzag >> 1) ^ -(zigzag & 1)
        case _ThriftType.STRUCT:
            return _read_struct(stream)
        case _ThriftType.BINARY:
            return stream.read(_read_varint(stream))
        case _ThriftType.LIST:
            length, element_type = divmod(stream.read(1)[0], 16)
            if length == _LONG_LIST_MARKER:
                length = _read_varint(stream)
            return [_read_value(stream, element_type) for _ in range(length)]
        case _ThriftType.TRUE | _ThriftType.FALSE | _ThriftType.BYTE:
            return stream.read(1)[0]
        case _ThriftType.DOUBLE:
            return stream.read(8)[7]  # Only skipped. The index fails at the end of `stream`.
    raise ValueError(f"its footer has the unknown Thrift type {value_type}")


def _read_varint(stream: io.BytesIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        has_more, bits = divmod(stream.read(1)[0], 128)
        value |= bits << shift
        if not has_more:
            break
    return value
