"""`freshrec run`: run the pipeline on files, with an embedded Redis and without Kafka."""

import asyncio
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from freshrec.cli.options import (
    MODEL_SETTINGS,
    NOTIFICATION_SETTINGS,
    READER_SETTINGS,
    ItemsFileOption,
    with_settings,
)
from freshrec.console.signals import install_stop_signal_handlers
from freshrec.console.terminal import get_progress_display
from freshrec.errors import InputError
from freshrec.settings.app import AppSettings

if TYPE_CHECKING:
    from collections.abc import AsyncIterator

    from freshrec.cli.console_sink import ConsoleSink
    from freshrec.readers.source import Source
    from streams.messages.record_batch import RecordBatch

_log = logging.getLogger(__name__)

_FILE_HELP = "Purchases, as for `recommend`; - is stdin. Leave it out to bring --data-dir up to date."
_DEFAULT_HTTP_ADDRESS = "127.0.0.1:8080"
_DEFAULT_DATA_DIR = Path("freshrec-data")
_SERVE_HELP = f"Stay up with HTTP, on {_DEFAULT_HTTP_ADDRESS} and in {_DEFAULT_DATA_DIR} by default."


@with_settings(
    *READER_SETTINGS,
    "at",
    *MODEL_SETTINGS,
    "prefix",
    "refresh_period",
    "retention",
    "scrub_period",
    *NOTIFICATION_SETTINGS,
    "http",
)
def run(
    settings: AppSettings,
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE]...", help=_FILE_HELP, show_default=False)
    ] = None,
    items: ItemsFileOption = None,
    data_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the state here between runs.")
    ] = None,
    serve: Annotated[bool, typer.Option("--serve", help=_SERVE_HELP)] = False,
    notifications: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Append notifications here, as JSON lines.")
    ] = None,
) -> None:
    """Run the whole pipeline on a file, without Kafka.

    Starts a private Redis, prints each published list as a JSON line, and exits once every list is current.
    A user's highest version is their current list. A model setting or retention that is not given keeps its
    value in --data-dir.
    """
    from freshrec.cli.console_sink import ConsoleSink
    from freshrec.console.standard_error import make_standard_error_non_blocking
    from freshrec.readers.import_report import ImportReport
    from freshrec.readers.source import open_sources

    if not (files or items or data_dir or serve):
        raise InputError(
            "Give a purchases FILE, or - to read standard input. To see it work, try: freshrec demo"
        )
    sources = open_sources(files, items)
    report = ImportReport()
    http_address = None
    if serve:
        http_address = settings.http or _DEFAULT_HTTP_ADDRESS
        data_dir = data_dir or _DEFAULT_DATA_DIR
    elif settings.http:
        _log.warning("The http setting does nothing without --serve.")
    is_unbounded = serve or any(source.is_live for source in sources)
    if is_unbounded:
        make_standard_error_non_blocking()
    sink = ConsoleSink(report, notifications, atomic_lines=is_unbounded)
    with get_progress_display():
        asyncio.run(_run_pipeline(settings, sources, sink, data_dir, http_address))
    if not serve:
        report.write_summary()


async def _run_pipeline(
    settings: AppSettings,
    sources: list[Source],
    sink: ConsoleSink,
    data_dir: Path | None,
    http_address: str | None,
) -> None:
    """Process `sources`. With an `http_address`, keep serving until a stop signal arrives."""
    from freshrec.readers.batches import read_batches
    from freshrec.web.optional_server import serve_http_if_enabled
    from store.embedded.server import run_embedded_redis
    from store.tables.settings import get_given_values
    from streams.queries.local_subscriptions import LocalSubscriptions
    from streams.queries.service import Service
    from streams.runtime.embedded_worker import EmbeddedWorker

    async def read_input() -> AsyncIterator[RecordBatch]:
        async for batch in read_batches(sources, settings, sink.report):
            yield batch
        sink.report.record_expired_lines(*worker.count_expired_lines())
        if http_address:  # A server keeps running, so the summary cannot wait until it exits.
            get_progress_display().stop()
            sink.report.write_summary()

    subscriptions = LocalSubscriptions()
    service = Service(subscriptions, serves_queries=http_address is not None)
    stop_event = install_stop_signal_handlers() if http_address else None
    worker = EmbeddedWorker(get_given_values(settings), settings, sink, subscriptions, service)
    async with serve_http_if_enabled(service, settings, http_address) as http_url:
        # Events accepted over HTTP have no other durable copy, so Redis must fsync each write.
        with run_embedded_redis(data_dir, sync_each_write=http_url is not None) as redis_url:
            if http_url:
                _log.info("Serving on %s, with the state in %s. Ctrl-C stops it.", http_url, data_dir)
            is_live = any(source.is_live for source in sources)
            await worker.run(redis_url, read_input(), is_live=is_live, stop_event=stop_event)
