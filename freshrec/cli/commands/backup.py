"""`freshrec export` and `freshrec restore`: back up the store to a file, and load it again."""

import asyncio
import logging
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from freshrec.cli.options import DataDirOption, with_settings
from freshrec.errors import InputError
from freshrec.settings.app import AppSettings

if TYPE_CHECKING:
    from store.core.store import Store

_log = logging.getLogger(__name__)

_SIGNAL_EXIT_BASE = 128  # Shells report termination by signal N as exit status 128 + N.
_STANDARD_STREAM = Path("-")
_BackupFileArgument = Annotated[
    Path, typer.Argument(metavar="[FILE]", help="Gzipped if it ends in .gz; - is a pipe.", show_default=False)
]


@with_settings("redis", "prefix")
def export(
    settings: AppSettings, file: _BackupFileArgument = _STANDARD_STREAM, data_dir: DataDirOption = None
) -> None:
    """Back up the whole store. Workers can keep running."""
    from freshrec.cli.store_access import run_with_store

    if file == _STANDARD_STREAM and sys.stdout.isatty():
        raise InputError("Name a FILE for the export, or redirect it.")
    _install_sigterm_handler()
    run_with_store(settings, data_dir, lambda store: _export_store(store, file))


async def _export_store(store: Store, file: Path) -> None:
    from freshrec.cli.backup_file import open_backup_writer
    from store.admin.export import export_chunks

    with open_backup_writer(file, store.format_version) as writer:
        async for chunk in export_chunks(store):
            # A blocked pipe must not stall the event loop, which renews the log's retention.
            await asyncio.to_thread(writer.write_chunk, chunk)
    user_count = await store.redis.hlen(store.keys.facts)
    _log.info("Exported the store, with %s users.", f"{user_count:,}")


@with_settings("redis", "prefix")
def restore(
    settings: AppSettings,
    file: _BackupFileArgument = _STANDARD_STREAM,
    data_dir: DataDirOption = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace the store that is there.")] = False,
) -> None:
    """Put an export back, whole or not at all.

    Workers then read Kafka from the export's offsets, and publish every list again.
    """
    from freshrec.cli.backup_file import open_backup_reader
    from freshrec.cli.store_access import open_redis
    from store.admin.restore import restore_store

    if file == _STANDARD_STREAM and sys.stdin.isatty():
        raise InputError("Name the FILE to restore, or pipe it in.")
    _install_sigterm_handler()
    with open_backup_reader(file) as chunks, open_redis(settings, data_dir, exclusive=True) as redis_url:
        asyncio.run(restore_store(redis_url, settings.prefix, chunks, replace=replace))
    _log.info("Restored the store.")


def _install_sigterm_handler() -> None:
    """Make SIGTERM raise `SystemExit`, so that context managers remove their temporary data."""
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(_SIGNAL_EXIT_BASE + signal_number))
