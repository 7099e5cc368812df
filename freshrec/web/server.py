"""Run the HTTP server on the pipeline's event loop."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial

from aiohttp import web

from freshrec.errors import InputError
from freshrec.settings.app import AppSettings
from freshrec.settings.http import is_loopback
from freshrec.web.application import create_application
from freshrec.web.connections import ConnectionLimiter, ConnectionLimits, reserve_descriptors
from streams.common.addresses import split_address
from streams.common.concurrency import cancel_tasks
from streams.queries.service import Service

_SHUTDOWN_TIMEOUT_SECONDS = 2.0
_LISTEN_BACKLOG = 1024


@asynccontextmanager
async def serve_http(
    service: Service, settings: AppSettings, address: str, limits: ConnectionLimits | None = None
) -> AsyncIterator[str]:
    """Listen on `address` (HOST:PORT; port 0 picks a free one), and yield the server's URL.

    `limits` defaults to as many connections as the limit on open files allows.
    Raises `InputError` if the address is unavailable, or is not loopback and `settings` has no token.
    """
    host, port = split_address(address)
    if not (is_loopback(host) or settings.http_tokens):
        raise InputError(f"Serving on {host} needs a token. Set FRESHREC_HTTP_TOKEN, or use 127.0.0.1.")
    limiter = ConnectionLimiter(limits or ConnectionLimits(reserve_descriptors()))
    app = create_application(service, settings)
    app.middlewares.insert(0, limiter.track_request)
    # Paths contain user ids, so aiohttp must not log any request, including a malformed one.
    silent_logger = logging.Logger(__name__, logging.CRITICAL)
    runner = web.AppRunner(
        app,
        access_log=None,
        logger=silent_logger,
        auto_decompress=False,
        shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    await runner.setup()
    assert runner.server is not None
    expiry_task = asyncio.create_task(limiter.close_expired_connections())
    try:
        create_protocol = partial(limiter.create_protocol, runner.server)
        try:
            server = await asyncio.get_running_loop().create_server(
                create_protocol, host.strip("[]"), port, backlog=_LISTEN_BACKLOG
            )
        except OSError as error:
            # A failed name lookup has a negative errno.
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
            raise InputError(f"Cannot serve on {address} ({cause}). Choose another --http.") from error
        with closing(server):
            bound_port = server.sockets[0].getsockname()[1]
            yield f"http://{host}:{bound_port}"
    finally:
        await cancel_tasks([expiry_task])
        await runner.cleanup()
