"""Create a Faust app that has no tables, web server or producer. It overrides Faust's startup hooks."""

import asyncio
from typing import Any

import faust


def create_faust_app(name: str, *, use_kafka: bool, **options: Any) -> faust.App:
    """Return an app called `name` on the running loop, with `options` as additional Faust settings.

    It connects to a broker only with `use_kafka`.
    """
    app = faust.App(
        name,
        loop=asyncio.get_running_loop(),
        web_enabled=False,
        stream_buffer_maxsize=4,  # in batches
        stream_wait_empty=False,  # The offsets are in Redis, so an unfinished batch is read again.
        topic_disable_leader=True,
        topic_allow_declare=False,
        table_standby_replicas=0,
        **options,
    )
    app.boot_strategy = faust.App.BootStrategy(app, enable_kafka=use_kafka, enable_kafka_producer=False)
    _skip_table_setup(app)
    return app


def _skip_table_setup(app: Any) -> None:
    """Stop `app` from creating a directory for tables, and from waiting a second for them to register."""

    async def skip_directory_creation() -> None:
        pass

    async def start_tables_without_delay() -> None:
        await app.tables._update_channels()
        await app.tables.recovery.start()

    app.on_first_start = skip_directory_creation
    app.tables.on_start = start_tables_without_delay
