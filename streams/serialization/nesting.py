"""The limit on JSON nesting. It is checked before decoding, since a decoder's own limit is the C stack."""

import re

import numpy as np

from streams.messages.schemas import MAX_NESTING

# The closing quote is optional, so that an unterminated string is scanned once.
_STRING_PATTERN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_DEPTH_CHANGE_BY_BYTE = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class NestingError(ValueError):
    """A document has more than MAX_NESTING levels of arrays and objects."""

    def __init__(self) -> None:
        super().__init__(f"the JSON is nested deeper than the limit of {MAX_NESTING} levels")


def check_nesting(document: bytes, envelope_depth: int = 0) -> None:
    """Raise NestingError if `document`, valid JSON or not, is deeper than the limit plus `envelope_depth`."""
    max_depth = MAX_NESTING + envelope_depth
    if document.count(b"[") + document.count(b"{") > max_depth:
        structure = np.frombuffer(_STRING_PATTERN.sub(b"", document), np.uint8)
        if _DEPTH_CHANGE_BY_BYTE[structure].cumsum(dtype=np.int32).max(initial=0) > max_depth:
            raise NestingError
