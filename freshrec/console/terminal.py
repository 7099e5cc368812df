"""Writes data to standard output and progress bars to standard error."""

import sys
from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress


def print_lines(lines: Iterable[bytes]) -> None:
    """Write `lines`, each followed by a newline, to standard output, and flush."""
    output = sys.stdout.buffer
    output.write(b"".join(line + b"\n" for line in lines))
    output.flush()


def escape_control_characters(text: str) -> str:
    """Return `text` with non-printable characters escaped, so that input cannot control the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


@cache
def get_progress_display() -> Progress:
    """Return the process-wide display. It shows while its context is entered, if standard error is a TTY."""
    from rich.console import Console
    from rich.progress import Progress

    is_disabled = not sys.stderr.isatty()
    return Progress(console=Console(stderr=True), transient=True, redirect_stdout=False, disable=is_disabled)


def add_progress_bar(description: str) -> Callable[[float], None]:
    """Add a bar labelled `description`, and return a callback that sets its completed fraction (0 to 1)."""
    progress_display = get_progress_display()
    task_id = progress_display.add_task(description, total=1)
    return lambda fraction: progress_display.update(task_id, completed=fraction)


def stop_progress_before_output() -> None:
    """Stop the progress display if standard output is a TTY, where data would overwrite the bars."""
    if sys.stdout.isatty():
        get_progress_display().stop()
