"""A standard error that nothing reads."""

import os

from freshrec.console.standard_error import NonBlockingFile
from tests.support.commands import wait_until_true


def test_unread_pipe_drops_whole_lines_and_counts_them(caplog):
    read_descriptor, write_descriptor = os.pipe()
    file = NonBlockingFile(write_descriptor, max_buffered_bytes=10_000)
    line = b"x" * 999 + b"\n"
    for _ in range(2000):
        file.write(line)

    os.set_blocking(read_descriptor, False)
    received = bytearray()
    with os.fdopen(read_descriptor, "rb", buffering=0) as pipe:

        def is_every_line_accounted_for():
            received.extend(pipe.read() or b"")
            return received.count(line) + sum(record.args["count"] for record in caplog.records) == 2000

        wait_until_true(is_every_line_accounted_for)
    os.close(write_descriptor)
    assert caplog.records
    assert received == line * received.count(line)
