"""Encoding and decoding of schemaless JSON. Typed messages use msgspec.

orjson limits integers to 64 bits, while an id may have 512 digits and attributes pass through unchanged.
A document with such an integer therefore goes through msgspec.
"""

from typing import Any

import msgspec
import orjson

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_INTEGER = b"0" * 19  # Every shorter integer fits in int64.


def decode_json(document: bytes) -> Any:
    """Return the value of `document`, with exact integers. Raise ValueError if it is not JSON."""
    if _LONG_INTEGER in document.translate(_DIGITS_TO_ZERO):
        return msgspec.json.decode(document)
    return orjson.loads(document)


def encode_json(value: Any, *, sort_keys: bool = False) -> bytes:
    """Return `value`, which may hold integers of any size, as compact JSON."""
    try:
        return orjson.dumps(value, option=orjson.OPT_SORT_KEYS if sort_keys else None)
    except orjson.JSONEncodeError:
        return msgspec.json.encode(value, order="sorted" if sort_keys else None)
