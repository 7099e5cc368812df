"""Checks an xlsx archive against the limits before fastexcel decodes it, and compacts its sparse sheets."""

import io
import re
import zipfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from freshrec.errors import InputError
from freshrec.readers.formats.sheet_grid import compact_grid, estimate_area, read_grid
from freshrec.readers.limits import check_column_count, check_decoded_size, compute_max_decoded_bytes

# The parts that fastexcel reads, apart from the sheets, as `_normalize_part_name` returns them.
_WORKBOOK_PART = "xl/workbook.xml"
_RELATIONSHIPS_PART = "xl/_rels/workbook.xml.rels"
_SHARED_STRINGS_PART = "xl/sharedstrings.xml"
_OTHER_PARTS = ("_rels/.rels", "xl/styles.xml")

_BYTES_PER_CELL = 32  # fastexcel's memory for one cell, even an empty one, or for one shared string
_ELEMENT_TREE_EXPANSION = 25  # the memory of a parsed tree, for each byte of XML
_MIN_SHARED_CELL_XML_BYTES = len('<c t="s"><v>0</v></c>')
# A sheet is compacted if its area exceeds this base plus one cell for every two bytes of XML.
_BASE_AREA = 100_000

_SHARED_STRING_PATTERN = re.compile(rb"<(?:\w++:)?+si[\s/>]")
_UNIQUE_COUNT_PATTERN = re.compile(rb"""<[^<>]*?\suniqueCount\s*=\s*["']([0-9]+)[^<>]*>""")
_MAX_ROOT_TAG_OFFSET = 4096
_SHARED_INDEX_PATTERN = re.compile(rb"""t=["']s["'][^<>]{0,200}+>\s*+<(?:\w++:)?+v[^<>]*+>([0-9]{1,9})""")


class CheckedWorkbook(NamedTuple):
    """An xlsx archive that is within the limits."""

    content: bytes
    row_numbers: dict[str, list[int]]  # by the name of a compacted sheet: each row's original number


def load_workbook(name: str, path: Path) -> CheckedWorkbook:
    """Return the workbook at `path`, or raise `InputError`, naming `name`, if it exceeds a limit."""
    with zipfile.ZipFile(path) as zip_file:
        archive = _Archive(name, zip_file, path.stat().st_size)
        sheet_parts = _read_sheet_parts(archive)
        string_sizes = _read_shared_string_sizes(archive)
        for part_name in _OTHER_PARTS:
            archive.read_part(part_name)

        row_numbers = {}
        for sheet_name, part_name in sheet_parts:
            if numbers := _check_sheet(archive, sheet_name, part_name, string_sizes):
                row_numbers[sheet_name] = numbers
        return CheckedWorkbook(archive.rebuild() if row_numbers else path.read_bytes(), row_numbers)


class _Archive:
    """The parts of `zip_file`, the file `name` of `file_bytes`, and the total size of what has been read."""

    def __init__(self, name: str, zip_file: zipfile.ZipFile, file_bytes: int) -> None:
        self.name = name
        self.file_bytes = file_bytes
        self.replacements: dict[str, bytes] = {}  # new content, by part name
        self._zip_file = zip_file
        self._members = {_normalize_part_name(member.filename): member for member in zip_file.infolist()}
        self._read_part_names: set[str] = set()
        self._decoded_bytes = 0
        if len(self._members) < len(zip_file.infolist()):
            raise ValueError("two of its parts have the same name")

    def add_decoded_bytes(self, byte_count: int) -> None:
        """Add `byte_count` to the total, and raise `InputError` if that exceeds the limit."""
        self._decoded_bytes += byte_count
        check_decoded_size(self.name, self._decoded_bytes, self.file_bytes)

    def read_part(self, part_name: str, expansion: int = 1) -> bytes:
        """Return the part `part_name`, or b"" if it is absent. Each byte counts as `expansion` bytes."""
        member = self._members.get(part_name)
        if member is None:
            return b""
        self.add_decoded_bytes(member.file_size * expansion)
        self._read_part_names.add(part_name)
        return self._read_member(member)

    def rebuild(self) -> bytes:
        """Return an uncompressed archive of the parts that have been read, with `replacements` applied."""
        output = io.BytesIO()
        with zipfile.ZipFile(output, "w") as zip_file:
            for part_name in self._read_part_names:
                member = self._members[part_name]
                content = self.replacements.pop(part_name, None) or self._read_member(member)
                zip_file.writestr(member.filename, content)
        return output.getvalue()

    def _read_member(self, member: zipfile.ZipInfo) -> bytes:
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{member.filename} has an unsupported compression method")
        with self._zip_file.open(member) as file:
            # With a size, a member that is larger than declared fails its CRC without being inflated.
            return file.read(member.file_size + 1)


def _normalize_part_name(name: str) -> str:
    return name.replace("\\", "/").lower().removeprefix("/")


def _read_sheet_parts(archive: _Archive) -> list[tuple[str, str]]:
    """Return the name and the part name of each sheet."""
    workbook_xml = archive.read_part(_WORKBOOK_PART, _ELEMENT_TREE_EXPANSION)
    if not workbook_xml:
        raise ValueError(f"it lacks {_WORKBOOK_PART}. Save it as xlsx or CSV.")
    relationships = ElementTree.fromstring(archive.read_part(_RELATIONSHIPS_PART, _ELEMENT_TREE_EXPANSION))
    targets = {element.get("Id"): element.get("Target", "") for element in relationships}
    sheet_parts = []
    for sheet in ElementTree.fromstring(workbook_xml).iterfind(".//{*}sheet"):
        for attribute, value in sheet.items():
            if attribute.endswith("}id") and value in targets:
                part_name = "xl/" + _normalize_part_name(targets[value]).removeprefix("xl/")
                sheet_parts.append((sheet.get("name", ""), part_name))
    return sheet_parts


def _read_shared_string_sizes(archive: _Archive) -> NDArray[np.int64]:
    """Return the size in bytes of each shared string's XML element."""
    xml = archive.read_part(_SHARED_STRINGS_PART)
    if unique_count := _UNIQUE_COUNT_PATTERN.search(xml, endpos=_MAX_ROOT_TAG_OFFSET):
        archive.add_decoded_bytes(int(unique_count[1]) * _BYTES_PER_CELL)  # fastexcel reserves this many.
    offsets = np.fromiter(map(re.Match.start, _SHARED_STRING_PATTERN.finditer(xml)), np.int64)
    return np.diff(offsets, append=len(xml))


def _check_sheet(
    archive: _Archive, sheet_name: str, part_name: str, string_sizes: NDArray[np.int64]
) -> list[int]:
    """Check the sheet in `part_name`. If it is sparse, compact it and return its original row numbers."""
    xml = archive.read_part(part_name)
    table_name = f"{archive.name}, sheet {sheet_name},"
    max_bytes = compute_max_decoded_bytes(archive.file_bytes)

    # 1. Each cell gets its own copy of a shared string. Most sheets pass by an upper bound.
    if int(string_sizes.max(initial=0)) * (len(xml) // _MIN_SHARED_CELL_XML_BYTES) > max_bytes:
        indexes = np.fromiter((int(match[1]) for match in _SHARED_INDEX_PATTERN.finditer(xml)), np.int64)
        check_decoded_size(table_name, int(string_sizes.take(indexes, mode="clip").sum()), archive.file_bytes)

    # 2. The grid is allocated whole.
    max_area = min(_BASE_AREA + len(xml) // 2, max_bytes // _BYTES_PER_CELL)
    estimated_area = estimate_area(xml)
    if estimated_area is not None and estimated_area <= max_area:
        return []
    grid = read_grid(xml)
    check_column_count(table_name, len(grid.column_numbers))
    if grid.area <= max_area:
        return []
    if grid.compact_area * _BYTES_PER_CELL > max_bytes:
        raise InputError(
            f"{table_name} has cells in {len(grid.row_numbers):,} rows and {len(grid.column_numbers):,} "
            f"columns, over the limit of {max_bytes // _BYTES_PER_CELL:,} cells for a file of "
            f"{archive.file_bytes:,} bytes. Save it as CSV, which is streamed."
        )
    archive.replacements[part_name] = compact_grid(xml, grid)
    return grid.row_numbers
