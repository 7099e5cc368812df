"""Read and write backup files.

A backup is JSON Lines, optionally gzipped: a header line, one line for each `ExportChunk` with its values
in base64, and a final line with the SHA-256 checksum of the chunks.
"""

import gzip
import hashlib
import os
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import batched, count
from pathlib import Path
from typing import IO

import msgspec

from freshrec.errors import InputError
from freshrec.readers.limits import compute_max_decoded_bytes
from freshrec.readers.source import is_standard_input
from store.admin.export import EXPORTED_KEYS, ExportChunk
from store.core.store import check_format_version

_GZIP_LEVEL = 1
_OWNER_ONLY_MODE = 0o600
_STDIN_DESCRIPTOR = 0
_BYTES_PER_READ = 1_000_000
_MAX_HEADER_BYTES = 1_000_000
_MAX_LINE_BYTES = 720_000_000  # Redis's largest value, 512 MiB, in base64
_MAX_VALUES_PER_LINE = 1_000_000  # An export writes about 10,000 at most.
_TARGET_CHUNK_BYTES = 16_000_000
_INDIVISIBLE_KEYS = ("log", "weights", "item_ids")  # The other chunks are a hash's fields and values.


class _Line(msgspec.Struct, omit_defaults=True):
    """A header sets `freshrec_export`, a chunk sets `key` and `values`, and the last line sets `sha256`."""

    freshrec_export: int | None = None  # the store's format version
    key: str | None = None
    values: list[bytes] = []
    sha256: str | None = None


_decode_line = msgspec.json.Decoder(_Line).decode


class BackupWriter:
    """Writes a backup to `file`, starting with the header, which has the store's `format_version`."""

    def __init__(self, file: IO[bytes], format_version: int) -> None:
        self._file = file
        self._checksum = hashlib.sha256()
        self._write_line(_Line(freshrec_export=format_version))

    def write_chunk(self, chunk: ExportChunk) -> None:
        """Append `chunk`, and add it to the checksum."""
        for part in _split_chunk(chunk):
            self._checksum.update(msgspec.msgpack.encode(part))
            self._write_line(_Line(key=part.key, values=part.values))

    def write_checksum(self) -> None:
        """Append the last line, without which the backup cannot be restored."""
        self._write_line(_Line(sha256=self._checksum.hexdigest()))

    def _write_line(self, line: _Line) -> None:
        self._file.write(msgspec.json.encode(line) + b"\n")


@contextmanager
def open_backup_writer(path: Path, format_version: int) -> Iterator[BackupWriter]:
    """Yield a writer to `path` ("-" is standard output), and write the checksum if the block succeeds."""
    with _open_output(path) as file, ExitStack() as stack:
        content = stack.enter_context(gzip.open(file, "wb", _GZIP_LEVEL)) if _is_gzip_path(path) else file
        writer = BackupWriter(content, format_version)  # type: ignore[arg-type]
        yield writer
        writer.write_checksum()


@contextmanager
def open_backup_reader(path: Path) -> Iterator[Iterator[ExportChunk]]:
    """Check the header of the backup at `path` ("-" is standard input), and yield an iterator of chunks.

    The iterator raises `InputError`, at the latest after the last chunk, if the file is truncated or corrupt.
    """
    is_stdin = is_standard_input(path)
    source_name = "Standard input" if is_stdin else str(path)
    with open(_STDIN_DESCRIPTOR, "rb", closefd=False) if is_stdin else path.open("rb") as file:
        raw_lines = _read_raw_lines(source_name, file, is_gzipped=_is_gzip_path(path))
        lines = _decode_lines(source_name, raw_lines)
        format_version = next(lines, _Line()).freshrec_export
        if format_version is None:
            raise InputError(f"{source_name} is not from `freshrec export`: it lacks the header.")
        check_format_version(str(format_version))
        yield _read_chunks(source_name, lines)


def _split_chunk(chunk: ExportChunk) -> Iterator[ExportChunk]:
    """Yield `chunk` in parts of up to _TARGET_CHUNK_BYTES, or of one field, so that its lines can be read."""
    if chunk.key in _INDIVISIBLE_KEYS or sum(map(len, chunk.values)) <= _TARGET_CHUNK_BYTES:
        yield chunk
        return
    values: list[bytes] = []
    byte_count = 0
    for field, value in batched(chunk.values, 2, strict=True):
        if values and byte_count + len(field) + len(value) > _TARGET_CHUNK_BYTES:
            yield ExportChunk(chunk.key, values)
            values = []
            byte_count = 0
        values += (field, value)
        byte_count += len(field) + len(value)
    yield ExportChunk(chunk.key, values)


def _is_gzip_path(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def _open_output(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` for writing. A regular file gets mode 600, and is replaced atomically on success."""
    if is_standard_input(path):
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif path.exists() and not path.is_file():
        with path.open("wb") as device:
            yield device
    else:
        target_path = path.resolve(strict=False)
        parent_directory = target_path.parent.resolve(strict=True)
        with tempfile.TemporaryDirectory(dir=parent_directory, prefix=".export-") as temporary_directory:
            temporary_path = Path(temporary_directory) / target_path.name
            temporary_path.touch(_OWNER_ONLY_MODE)
            with temporary_path.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(target_path)


def _read_raw_lines(source_name: str, file: IO[bytes], *, is_gzipped: bool) -> Iterator[bytearray]:
    """Yield the lines of `file`, and raise `InputError` as soon as one exceeds a limit."""
    content = gzip.GzipFile(fileobj=file) if is_gzipped else file
    for line_number in count(1):
        line = bytearray()
        while not line.endswith(b"\n") and (block := content.readline(_BYTES_PER_READ)):
            line += block
            max_bytes = _MAX_HEADER_BYTES if line_number == 1 else _MAX_LINE_BYTES
            advice = ""
            if is_gzipped and (max_decoded_bytes := _compute_max_gzip_line_bytes(file)) < max_bytes:
                max_bytes = max_decoded_bytes
                advice = " If it is from `freshrec export`, unzip it first."
            if len(line) > max_bytes:
                raise InputError(
                    f"{source_name} line {line_number} is over the limit of {max_bytes:,} bytes. "
                    f"Nothing was restored.{advice}"
                )
        if not line:
            return
        if line.count(b",") > _MAX_VALUES_PER_LINE:
            raise InputError(
                f"{source_name} line {line_number} is over the limit of {_MAX_VALUES_PER_LINE:,} values. "
                "Nothing was restored."
            )
        yield line


def _compute_max_gzip_line_bytes(file: IO[bytes]) -> int:
    return compute_max_decoded_bytes(file.tell() if file.seekable() else 0)


def _decode_lines(source_name: str, raw_lines: Iterator[bytearray]) -> Iterator[_Line]:
    line_number = 0
    try:
        for line_number, line in enumerate(raw_lines, 1):
            # Only the header can have a byte-order mark. The other lines are decoded without a copy.
            text = line.decode("utf-8-sig") if line_number == 1 else line
            if not text.isspace():
                yield _decode_line(text)
    except UnicodeDecodeError:
        raise InputError(f"{source_name} is not UTF-8 text. Unzip it, or name it as a .gz file.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{source_name} is not a whole gzip file ({error}). Copy it again.") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(
            f"{source_name} is not a whole freshrec export: line {line_number} is wrong ({error})."
        ) from None


def _read_chunks(source_name: str, lines: Iterator[_Line]) -> Iterator[ExportChunk]:
    checksum = hashlib.sha256()
    for line in lines:
        if line.key not in EXPORTED_KEYS or not line.values:
            # A line that is not a chunk must be the checksum, and the last line.
            if line.sha256 != checksum.hexdigest() or next(lines, None):
                raise InputError(f"{source_name} has changed since it was exported. Nothing was restored.")
            return
        chunk = ExportChunk(line.key, line.values)
        checksum.update(msgspec.msgpack.encode(chunk))
        yield chunk
    raise InputError(f"{source_name} is cut short: it lacks its last line. Nothing was restored.")
