"""The limits on the lines of a backup file."""

import gzip
from pathlib import Path

import pytest

from freshrec.cli import backup_file
from freshrec.cli.backup_file import open_backup_reader, open_backup_writer
from freshrec.errors import InputError
from freshrec.readers import limits
from store.admin.export import ExportChunk
from store.core.keys import FORMAT_VERSION

HEADER = b'{"freshrec_export":%d}\n' % FORMAT_VERSION


def read_chunks(path):
    with open_backup_reader(path) as chunks:
        return list(chunks)


@pytest.mark.parametrize(
    ("file_name", "prefix", "repeated_text", "expected_error"),
    [
        ("backup", b"", b"aa", "line 1 is over the limit of 1,000,000 bytes"),
        ("backup", HEADER, b"aaaaaa", "line 2 is over the limit of 8,000,000 bytes"),
        ("backup.gz", HEADER, b"aaaa", "line 2 is over the limit .* unzip it first"),
        ("backup", HEADER + b'{"key":"facts","values":[', b'"",', "over the limit of 1,000,000 values"),
    ],
)
def test_line_over_limit_is_refused(file_name, prefix, repeated_text, expected_error, monkeypatch):
    monkeypatch.setattr(backup_file, "_MAX_LINE_BYTES", 8_000_000)
    monkeypatch.setattr(limits, "_BASE_DECODED_BYTES", 1_000_000)
    content = prefix + repeated_text * 1_500_000
    path = Path(file_name)
    path.write_bytes(gzip.compress(content) if path.suffix else content)
    with pytest.raises(InputError, match=expected_error):
        read_chunks(path)


def test_large_hash_page_is_written_as_several_lines(monkeypatch):
    monkeypatch.setattr(backup_file, "_TARGET_CHUNK_BYTES", 100)
    values = [b"a", b"x" * 200, b"b", b"x" * 40, b"c", b"x" * 40, b"d", b"x" * 40]
    path = Path("backup")
    with open_backup_writer(path, FORMAT_VERSION) as writer:
        writer.write_chunk(ExportChunk("facts", values))
    assert [chunk.values for chunk in read_chunks(path)] == [values[:2], values[2:6], values[6:]]
