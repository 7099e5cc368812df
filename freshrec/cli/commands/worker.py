"""`freshrec worker`: run the production pipeline between Kafka and Redis."""

import asyncio
import logging

from freshrec.cli.options import (
    KAFKA_SETTINGS,
    MAPPING_SETTINGS,
    MODEL_SETTINGS,
    NOTIFICATION_SETTINGS,
    TOPIC_SETTINGS,
    with_settings,
)
from freshrec.console.log_setup import configure_service_logging
from freshrec.console.signals import install_stop_signal_handlers
from freshrec.errors import InputError
from freshrec.settings.app import AppSettings

_log = logging.getLogger(__name__)

_RUNTIME_SETTINGS = ("refresh_period", "at", "retention", "scrub_period", "session_timeout", "log_format")


@with_settings(
    "redis",
    *KAFKA_SETTINGS,
    *TOPIC_SETTINGS,
    "orders_topic",
    *MAPPING_SETTINGS,
    "partitions",
    *MODEL_SETTINGS,
    *NOTIFICATION_SETTINGS,
    "http",
    *_RUNTIME_SETTINGS,
)
def worker(settings: AppSettings) -> None:
    """Run the production pipeline between Kafka and Redis.

    Reads PREFIX.purchases and PREFIX.items, and publishes to PREFIX.recommendations, PREFIX.notifications
    and PREFIX.rejected. Creates missing topics. Start more workers to scale out. A model setting or
    retention that is not given keeps its stored value.
    """
    from freshrec.console.standard_error import make_standard_error_non_blocking

    if bool(settings.user_path) != bool(settings.orders_topic):
        raise InputError("--orders-topic goes together with --user-path, --item-path and --time-path.")
    make_standard_error_non_blocking()
    asyncio.run(_run_worker(settings))


async def _run_worker(settings: AppSettings) -> None:
    # Installed before the slow imports, so that a signal during startup also stops the worker cleanly.
    stop_event = install_stop_signal_handlers()

    from freshrec.web.optional_server import serve_http_if_enabled
    from store.tables.settings import get_given_values
    from streams.kafka.subscriber import KafkaFeeds
    from streams.queries.service import Service
    from streams.runtime.supervisor import supervise_worker
    from streams.runtime.worker import Worker

    service = Service(KafkaFeeds(settings), serves_queries=settings.http is not None)
    kafka_worker = Worker(get_given_values(settings), settings, service)
    configure_service_logging(settings.log_format, has_started=lambda: kafka_worker.has_started)
    async with serve_http_if_enabled(service, settings, settings.http) as url:
        if url:
            _log.info("Serving on %(url)s.", {"event": "serving", "url": url})
        await supervise_worker(kafka_worker, stop_event)
