"""The route that streams published messages as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, cast, get_args

from aiohttp import web
from aiokafka.errors import KafkaError

from freshrec.settings.app import AppSettings
from freshrec.web.requests import check_query_parameters
from freshrec.web.responses import RequestError
from freshrec.web.route_table import Access, Operation, QueryParameter, RouteGroup, route
from recommender.user_ids import normalize_user_id
from store.tables.notifications import UserMessage
from streams.common.concurrency import cancel_tasks
from streams.common.errors import BrokerError
from streams.queries.service import Feed, Service

MAX_LISTENERS = 32
_HEARTBEAT_INTERVAL_SECONDS = 3.0
_WRITE_TIMEOUT_SECONDS = 30.0
_FEEDS = get_args(Feed)
_DEFAULT_FEED = "recommendations"
_STREAM_PARAMETERS = (
    QueryParameter("topic", {"enum": _FEEDS, "default": _DEFAULT_FEED}, "Which messages."),
    QueryParameter("user_id", {"type": "string"}, "Only this user's."),
)
# Clients ignore lines that start with a colon.
_OPENING_COMMENT = b": listening\n\n"
_HEARTBEAT_COMMENT = b":\n\n"


class EventStreamRoutes(RouteGroup):
    """Streams a feed to at most `MAX_LISTENERS` clients at a time."""

    def __init__(self, service: Service, settings: AppSettings) -> None:
        super().__init__(service, settings)
        self._listener_tasks: set[asyncio.Task[Any]] = set()

    async def on_shutdown(self, app: web.Application) -> None:
        """End the open streams, which would otherwise delay the shutdown."""
        await cancel_tasks(list(self._listener_tasks))

    @route(
        "GET",
        "/v1/stream",
        access=Access.READ,
        operation=Operation(
            "stream",
            "Messages as they are published.",
            "text/event-stream",
            query_parameters=_STREAM_PARAMETERS,
        ),
        allow_head=False,
    )
    async def stream_messages(self, request: web.Request) -> web.StreamResponse:
        """Stream the feed in the `topic` query parameter until either side disconnects."""
        check_query_parameters(request, tuple(parameter.name for parameter in _STREAM_PARAMETERS))
        feed = request.query.get("topic") or _DEFAULT_FEED
        if feed not in _FEEDS:
            raise RequestError(400, f"topic must be {' or '.join(_FEEDS)}.", "topic")
        if len(self._listener_tasks) >= MAX_LISTENERS:
            raise RequestError(503, f"There are {MAX_LISTENERS} listeners already. Use Kafka for more.")
        listener_task = asyncio.create_task(self._serve_listener(request, cast(Feed, feed)))
        self._listener_tasks.add(listener_task)
        try:
            return await listener_task
        finally:
            self._listener_tasks.remove(listener_task)

    async def _serve_listener(self, request: web.Request, feed: Feed) -> web.StreamResponse:
        # X-Accel-Buffering stops an nginx proxy from buffering the events.
        headers = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
        response = web.StreamResponse(headers=headers)
        try:
            async with self._service.feed_source.subscribe(feed) as message_batches:
                await response.prepare(request)
                with suppress(ConnectionError, TimeoutError, KafkaError):
                    await _write_events(message_batches, response, request.query.get("user_id"))
        except BrokerError as error:
            raise RequestError(503, str(error)) from error
        if request.transport:
            # close() would wait to flush the write buffer, and the client may never read it.
            request.transport.abort()
        return response


async def _write_events(
    message_batches: AsyncIterator[list[UserMessage]], response: web.StreamResponse, user_id: str | None
) -> None:
    """Write the messages for `user_id`, or all if it is None, with heartbeats while there are none."""
    user_id = user_id and normalize_user_id(user_id)
    await response.write(_OPENING_COMMENT)
    last_write_time = time.monotonic()
    async for batch in message_batches:
        chunk = b"".join(
            b"data: %b\n\n" % message for recipient_id, message in batch if user_id in (None, recipient_id)
        )
        if chunk or time.monotonic() > last_write_time + _HEARTBEAT_INTERVAL_SECONDS:
            await asyncio.wait_for(response.write(chunk or _HEARTBEAT_COMMENT), _WRITE_TIMEOUT_SECONDS)
            last_write_time = time.monotonic()
