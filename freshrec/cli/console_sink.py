"""The output of `freshrec run`: standard output, the notifications file and the import report."""

import asyncio
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from freshrec.console.background_writer import BackgroundWriter
from freshrec.console.terminal import stop_progress_before_output
from freshrec.readers.import_report import ImportReport
from store.tables.lists import OutgoingList
from store.tables.notifications import UserMessage
from streams.messages.schemas import Rejection, encode_tombstone


class ConsoleSink:
    """A `Sink`: lists go to standard output, notifications to `notification_path`, rejections to `report`.

    `atomic_lines` is that of `BackgroundWriter`. The files stay open until the process exits.
    """

    def __init__(self, report: ImportReport, notification_path: Path | None, *, atomic_lines: bool) -> None:
        self.report = report
        self._list_writer = BackgroundWriter(sys.stdout.fileno, atomic_lines=atomic_lines)
        self._notification_writer = None
        if notification_path:
            self._notification_writer = _open_writer(notification_path, atomic_lines)

    async def publish_lists(self, lists: list[OutgoingList]) -> None:
        """Write `lists`, and each tombstone in its JSON form."""
        stop_progress_before_output()
        lines = [message or encode_tombstone(user_id, version) for user_id, version, message in lists]
        await _write_lines(self._list_writer, lines)

    async def send_notifications(self, notifications: list[UserMessage]) -> None:
        """Write `notifications`, if there is a file for them."""
        if self._notification_writer:
            lines = [notification.message for notification in notifications]
            await _write_lines(self._notification_writer, lines)

    async def send_rejections(self, rejections: list[Rejection]) -> None:
        """Count `rejections` in the report."""
        self.report.record_rejections(rejections)


def _open_writer(path: Path, atomic_lines: bool) -> BackgroundWriter:
    """Return a writer that appends to `path`. Raise `OSError` if it is not a FIFO and cannot be opened."""

    def open_file() -> int:
        return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)

    if path.is_fifo():  # Opening it blocks until it has a reader.
        return BackgroundWriter(open_file, atomic_lines=atomic_lines)
    descriptor = open_file()
    return BackgroundWriter(lambda: descriptor, atomic_lines=atomic_lines)


async def _write_lines(writer: BackgroundWriter, lines: Iterable[bytes]) -> None:
    await asyncio.wrap_future(writer.submit_write(b"".join(line + b"\n" for line in lines)))
