"""`freshrec demo`: run the embedded pipeline and the dashboard on generated events."""

import asyncio
import math
import sys
from typing import Annotated

import typer

from freshrec.cli.options import MODEL_SETTINGS, with_settings
from freshrec.console.signals import install_stop_signal_handlers
from freshrec.settings.app import AppSettings

_NON_INTERACTIVE_SECONDS = 20
_DEFAULT_HTTP_ADDRESS = "127.0.0.1:0"  # any free port
_SECONDS_HELP = (
    f"How long to stream. Default: until Ctrl-C on a terminal, or else {_NON_INTERACTIVE_SECONDS}."
)


@with_settings(*MODEL_SETTINGS, "http")
def demo(
    settings: AppSettings,
    seconds: Annotated[float | None, typer.Option(min=0, metavar="N", help=_SECONDS_HELP)] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="The same seed generates the same shop.")] = 1,
) -> None:
    """Watch the lists of a generated shop change, live, here and on the dashboard."""
    if seconds is None:
        seconds = math.inf if sys.stdout.isatty() else _NON_INTERACTIVE_SECONDS
    asyncio.run(_run_demo(settings, seconds, seed))


async def _run_demo(settings: AppSettings, seconds: float, seed: int) -> None:
    from freshrec.demo.generator import ShopGenerator
    from freshrec.demo.view import DemoView
    from freshrec.web.server import serve_http
    from store.embedded.server import run_embedded_redis
    from store.tables.settings import get_given_values
    from streams.queries.local_subscriptions import LocalSubscriptions
    from streams.queries.service import Service
    from streams.runtime.embedded_worker import EmbeddedWorker

    generator = ShopGenerator(seed)
    subscriptions = LocalSubscriptions()
    service = Service(subscriptions)
    stop_event = install_stop_signal_handlers()
    given_values = get_given_values(settings) | {"at": None, "retention": None}
    async with serve_http(service, settings, settings.http or _DEFAULT_HTTP_ADDRESS) as http_url:
        with run_embedded_redis() as redis_url, DemoView(generator, service.metrics, http_url) as view:
            worker = EmbeddedWorker(given_values, settings, view, subscriptions, service)
            await worker.run(redis_url, generator.generate_batches(seconds, stop_event), is_live=True)
