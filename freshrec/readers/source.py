"""Opens an input file or standard input, detects its format, and dispatches to that format's decoder.

The decoders are imported lazily, so that opening a source does not load Polars.
"""

import gzip
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from freshrec.errors import InputError
from freshrec.readers.formats.text_lines import TextLines
from streams.messages.record_batch import RecordKind

if TYPE_CHECKING:
    from freshrec.readers.formats.tables import JsonRecords, Table
    from freshrec.settings.app import AppSettings

_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1"
_ZIP_MAGIC = b"PK\x03\x04"  # An xlsx workbook is a ZIP archive.
_MAX_MAGIC_LENGTH = 4
_STDIN_DESCRIPTOR = 0


def is_standard_input(path: Path) -> bool:
    """Return True if `path` is "-"."""
    return str(path) == "-"


class Source:
    """An input of records of `kind`. The constructor opens `path`, so a missing file fails early."""

    def __init__(self, path: Path, kind: RecordKind) -> None:
        self.kind: RecordKind = kind
        self._path: Path | None
        if is_standard_input(path):
            self.name = "standard input"
            self._path = None
            self._file = open(_STDIN_DESCRIPTOR, "rb", closefd=False)  # noqa: SIM115
        else:
            self.name = str(path)
            self._path = path
            self._file = path.open("rb")
        self._is_gzipped = False
        self.is_live = not self._file.seekable()  # a pipe or a terminal, where data may arrive at any time
        self.fraction_read = 0.0

    def read_contents(
        self, settings: AppSettings, write_line: Callable[[str], None]
    ) -> Iterator[Table | JsonRecords]:
        """Yield the source's tables or JSON records, then close it. `write_line` reports omitted sheets."""
        from freshrec.readers.formats.columnar import read_parquet_table, read_workbook_tables

        with self._file, ExitStack() as exit_stack:
            leading_bytes = self._file.peek(_MAX_MAGIC_LENGTH)
            if leading_bytes.startswith(_PARQUET_MAGIC):
                path = self._ensure_regular_file(exit_stack)
                yield read_parquet_table(self.name, path, self._record_progress)
            elif leading_bytes.startswith(_ZIP_MAGIC):
                path = self._ensure_regular_file(exit_stack)
                yield from read_workbook_tables(
                    self.name, path, self.kind, settings, self._record_progress, write_line
                )
            else:
                self._is_gzipped = leading_bytes.startswith(_GZIP_MAGIC)
                if not self.is_live:
                    # A second pass reopens the file, which is not possible for redirected standard input.
                    self._path = self._ensure_regular_file(exit_stack)
                yield from self._read_text_contents(settings, exit_stack)

    def _read_text_contents(
        self, settings: AppSettings, exit_stack: ExitStack
    ) -> Iterator[Table | JsonRecords]:
        """Decode JSON Lines or delimited text, according to the first non-blank line, if there is one."""
        from freshrec.readers.formats.delimited import read_delimited_table
        from freshrec.readers.formats.json_lines import read_json_lines

        lines = self._open_lines(exit_stack)
        first_line = lines.peek_first_line()
        reread_lines = None if self.is_live else partial(self._open_lines, exit_stack)

        if first_line in ("[", "{") or first_line.startswith("[{"):
            raise InputError(
                f"{self.name} is one JSON document. Put each record on a line, as `jq -c '.[]'` does."
            )
        if first_line.startswith("{") or first_line.endswith("}"):
            yield read_json_lines(self.name, self.kind, lines, reread_lines, settings)
        elif first_line:
            yield read_delimited_table(self.name, self.kind, lines, reread_lines, settings)

    def _open_lines(self, exit_stack: ExitStack) -> TextLines:
        """Return the decompressed lines. Unless the source is live, reopen it until `exit_stack` closes."""
        path = None if self.is_live else self._path
        file = exit_stack.enter_context(path.open("rb")) if path else self._file
        file_size = (path.stat().st_size if path else 0) or sys.maxsize
        binary_stream = gzip.GzipFile(fileobj=file) if self._is_gzipped else file

        def read_bytes(max_byte_count: int) -> bytes:
            try:
                block = binary_stream.read1(max_byte_count)
            except (gzip.BadGzipFile, EOFError, zlib.error) as error:
                raise InputError(f"{self.name} is not a whole gzip file ({error}). Copy it again.") from None
            if path:
                self._record_progress(file.tell() / file_size)
            return block

        return TextLines(self.name, read_bytes)

    def _record_progress(self, fraction_read: float) -> None:
        self.fraction_read = fraction_read

    def _ensure_regular_file(self, exit_stack: ExitStack) -> Path:
        """Return a path that can be reopened: the source's, or a temporary copy that `exit_stack` deletes."""
        if self._path and not self.is_live:
            return self._path
        temporary_file = exit_stack.enter_context(tempfile.NamedTemporaryFile(prefix="freshrec-"))  # noqa: SIM115
        shutil.copyfileobj(self._file, temporary_file)
        temporary_file.flush()
        return Path(temporary_file.name)


def open_sources(purchase_paths: list[Path] | None, items_path: Path | None) -> list[Source]:
    """Open `items_path` and then each distinct path in `purchase_paths`.

    Items come first, so that an item's launch time is known before its purchases are applied.
    """
    inputs: list[tuple[Path, RecordKind]] = []
    if items_path:
        inputs.append((items_path, "items"))
    for path in dict.fromkeys(purchase_paths or ()):
        inputs.append((path, "purchases"))
    if sum(is_standard_input(path) for path, _ in inputs) > 1:
        raise InputError("Only one of FILE and --items can be standard input.")
    return [Source(path, kind) for path, kind in inputs]
