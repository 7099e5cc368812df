"""Measures and compacts the grid of a worksheet's XML.

fastexcel allocates the whole rectangle around a sheet's cells, and aborts the process if that fails. One cell
at XFD1048576 makes the rectangle 550 GB.
"""

import io
import re
from collections.abc import Iterator
from typing import NamedTuple

_LETTER_COUNT = 26
_CANONICAL_CELL_PATTERN = re.compile(rb'<c r="([A-Z]{1,3})([1-9][0-9]{0,6})"')
_PREFIXED_CELL_PATTERN = re.compile(rb":c[\s>]")
_TAG_PATTERN = re.compile(rb"<((?:[^\s<>:/]++:)?+)(c|row)(?=[\s/>])([^<>]*+)>")
_REFERENCE_PATTERN = re.compile(rb"""\sr\s*=\s*["']([^"']*)["']""")
_COORDINATES_PATTERN = re.compile(rb"([A-Za-z]{0,3})([0-9]{1,9})")


class Grid(NamedTuple):
    """The 1-based numbers, in ascending order, of the rows and the columns that have a cell."""

    row_numbers: list[int]
    column_numbers: list[int]

    @property
    def area(self) -> int:
        """The number of cells from A1 to the last row and column."""
        return self.row_numbers[-1] * self.column_numbers[-1] if self.row_numbers else 0

    @property
    def compact_area(self) -> int:
        """The number of cells without the empty rows and columns."""
        return len(self.row_numbers) * len(self.column_numbers)


def estimate_area(xml: bytes) -> int | None:
    """Return an upper bound of `Grid.area`, at most 4 times too high, or None if `xml` is not canonical.

    Canonical cells start with `<c r="A1"`. This is much faster than `read_grid`, since the regular expression
    skips every cell within the bounds so far.
    """
    if _PREFIXED_CELL_PATTERN.search(xml):
        return None
    last_column = b"A"
    last_row = b"9"
    position = 0
    while True:
        column_pattern = _build_range_pattern(last_column, b"A", b"Z")
        row_pattern = _build_range_pattern(last_row, b"0", b"9")
        outlier_pattern = re.compile(rb'<c(?! r="%b%b")(?=[\s>])(?![^<>]*/>)' % (column_pattern, row_pattern))
        outlier = outlier_pattern.search(xml, position)
        if outlier is None:
            return _parse_column(last_column) * int(last_row)
        cell = _CANONICAL_CELL_PATTERN.match(xml, outlier.start())
        if cell is None:
            return None
        column, row = cell.groups()
        last_column = max(last_column, column[:1].ljust(len(column), b"Z"), key=_parse_column)
        last_row = max(last_row, row[:1].ljust(len(row), b"9"), key=int)
        position = cell.end()


def read_grid(xml: bytes) -> Grid:
    """Return the grid of the worksheet `xml`. Raises `ValueError` if a cell reference is malformed."""
    row_numbers = set()
    column_numbers = set()
    for tag, row_number, column_number in _iterate_cells(xml):
        if not _is_empty(tag):
            row_numbers.add(row_number)
            column_numbers.add(column_number)
    return Grid(sorted(row_numbers), sorted(column_numbers))


def compact_grid(xml: bytes, grid: Grid) -> bytes:
    """Return the worksheet `xml` with its cells renumbered to omit the rows and columns that `grid` lacks."""
    new_rows = {number: index for index, number in enumerate(grid.row_numbers, 1)}
    new_columns = {number: _format_column(index) for index, number in enumerate(grid.column_numbers, 1)}
    output = io.BytesIO()
    position = 0
    for tag, row_number, column_number in _iterate_cells(xml):
        output.write(xml[position : tag.start()])
        position = tag.end()
        if not _is_empty(tag):
            attributes = _REFERENCE_PATTERN.sub(b"", tag[3])
            output.write(
                b'<%bc r="%b%d"%b>' % (tag[1], new_columns[column_number], new_rows[row_number], attributes)
            )
    output.write(xml[position:])
    return output.getvalue()


def _iterate_cells(xml: bytes) -> Iterator[tuple[re.Match[bytes], int, int]]:
    """Yield each cell's start tag, row number and column number. Without `r`, it follows the previous one."""
    row_number = 0
    column_number = 0
    for tag in _TAG_PATTERN.finditer(xml):
        coordinates = None
        if reference := _REFERENCE_PATTERN.search(tag[3]):
            coordinates = _COORDINATES_PATTERN.fullmatch(reference[1])
            if coordinates is None:
                raise ValueError(f"the cell reference {reference[1].decode(errors='replace')!r} is invalid")
        if tag[2] == b"row":
            row_number = int(coordinates[2]) if coordinates else row_number + 1
            column_number = 0
        elif coordinates:
            column_number = _parse_column(coordinates[1].upper())
            yield tag, int(coordinates[2]), column_number
        else:
            column_number += 1
            yield tag, row_number, column_number


def _is_empty(tag: re.Match[bytes]) -> bool:
    return tag[3].endswith(b"/")


def _build_range_pattern(last: bytes, lowest_digit: bytes, highest_digit: bytes) -> bytes:
    """Return a pattern for the numerals up to `last`, whose digits after the first are `highest_digit`."""
    first_digit = b"[%b-%b]" % (lowest_digit, last[:1])
    if len(last) == 1:
        return first_digit
    digit = b"[%b-%b]" % (lowest_digit, highest_digit)
    return b"%b?%b{1,%d}+" % (first_digit, digit, len(last) - 1)


def _parse_column(letters: bytes) -> int:
    number = 0
    for letter in letters:
        number = number * _LETTER_COUNT + letter - ord("A") + 1
    return number


def _format_column(number: int) -> bytes:
    letters = b""
    while number:
        number, remainder = divmod(number - 1, _LETTER_COUNT)
        letters = bytes([ord("A") + remainder]) + letters
    return letters
