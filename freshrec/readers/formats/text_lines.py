"""Decodes a binary stream to lines, and enforces MAX_ROW_BYTES before a row is complete in memory."""

import io
from collections.abc import Callable, Iterator
from itertools import chain, repeat

from freshrec.readers.limits import MAX_ROW_BYTES, build_row_size_error

_BYTES_PER_READ = 2**16


class TextLines(io.BufferedIOBase):
    """A single-pass iterable of the UTF-8 lines of the input `name`, with their line endings.

    `read_bytes` returns up to the given number of bytes, without waiting for more, and b"" at the end. The
    object is its own `TextIOWrapper`'s buffer, so sizes are checked once for each read, not for each line.
    """

    def __init__(self, name: str, read_bytes: Callable[[int], bytes]) -> None:
        self.name = name
        self.byte_count = 0  # the total read so far
        # A parser of rows that can span lines sets `has_multiline_rows`, and zeroes `row_byte_count` after
        # each row. Otherwise each line ending resets the count.
        self.has_multiline_rows = False
        self.row_byte_count = 0
        self._read_bytes = read_bytes
        self._line_feed_count = 0
        self._carriage_return_count = 0  # counted only until the first line feed
        # With errors="replace", a byte that is not valid UTF-8 affects only its own row.
        self._lines: Iterator[str] = io.TextIOWrapper(self, "utf-8-sig", errors="replace", newline="")

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return self._lines

    def peek_first_line(self) -> str:
        """Return the first non-blank line, stripped, or "" if there is none. Iteration still yields it."""
        for blank_line_count, line in enumerate(self._lines):
            if stripped_line := line.strip():
                self._lines = chain(repeat("\n", blank_line_count), [line], self._lines)
                return stripped_line
        return ""

    def readable(self) -> bool:
        """Return True, as `TextIOWrapper` requires."""
        return True

    def read1(self, size: int = -1, /) -> bytes:
        """Return the next block to `TextIOWrapper`, which accepts any length regardless of `size`."""
        if self.row_byte_count > MAX_ROW_BYTES:
            raise build_row_size_error(self.name, (self._line_feed_count or self._carriage_return_count) + 1)
        block = self._read_bytes(_BYTES_PER_READ)
        self.byte_count += len(block)
        self.row_byte_count += len(block)
        self._line_feed_count += block.count(b"\n")
        if not self._line_feed_count:
            self._carriage_return_count += block.count(b"\r")
        if not self.has_multiline_rows and (line_end := max(block.rfind(b"\n"), block.rfind(b"\r"))) >= 0:
            self.row_byte_count = len(block) - line_end - 1
        return block
