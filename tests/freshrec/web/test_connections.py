"""Timeouts and the limit on HTTP connections."""

import asyncio
from contextlib import AsyncExitStack, suppress
from urllib.parse import urlsplit

import pytest

from freshrec.settings.app import AppSettings
from freshrec.web.connections import ConnectionLimits
from freshrec.web.server import serve_http
from store.tables.lists import OutgoingList
from streams.queries.local_subscriptions import LocalSubscriptions
from streams.queries.service import Service

SHORT_TIMEOUTS = ConnectionLimits(first_request_timeout=0.5, idle_timeout=0.5)
TIMEOUT = 10


def format_request(path):
    return f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()


class Server:
    """An in-process server, and raw connections to it."""

    def __init__(self, exit_stack):
        self._exit_stack = exit_stack
        self.subscriptions = LocalSubscriptions()

    async def start(self, limits):
        context = serve_http(Service(self.subscriptions), AppSettings(), "127.0.0.1:0", limits)
        self._address = urlsplit(await self._exit_stack.enter_async_context(context))

    async def connect(self, data=b"", until=b""):
        """Send `data`, read up to `until`, and return the reader and the writer."""
        reader, writer = await asyncio.open_connection(self._address.hostname, self._address.port)
        self._exit_stack.callback(writer.close)  # This also keeps it from being collected, and so closed.
        writer.write(data)
        if until:
            await asyncio.wait_for(reader.readuntil(until), TIMEOUT)
        return reader, writer

    async def open_stream(self):
        reader, _ = await self.connect(format_request("/v1/stream"), until=b": listening")
        return reader

    async def assert_stream_open(self, reader):
        await self.subscriptions.publish_lists([OutgoingList("A", 1, b"{}")])
        await asyncio.wait_for(reader.readuntil(b"data: {}"), TIMEOUT)


@pytest.fixture
async def server():
    async with AsyncExitStack() as exit_stack:
        yield Server(exit_stack)


async def wait_until_closed(reader):
    with suppress(ConnectionResetError):
        await asyncio.wait_for(reader.read(), TIMEOUT)


async def test_silent_and_idle_connections_close_but_streams_stay(server):
    await server.start(SHORT_TIMEOUTS)
    stream_reader = await server.open_stream()
    silent_reader, _ = await server.connect()
    idle_reader, _ = await server.connect(format_request("/healthz"), until=b"alive")
    await wait_until_closed(silent_reader)
    await wait_until_closed(idle_reader)
    await server.assert_stream_open(stream_reader)


@pytest.mark.parametrize("first_request", [b"", format_request("/healthz")], ids=["new", "reused"])
async def test_slow_headers_do_not_extend_timeout(server, first_request):
    await server.start(SHORT_TIMEOUTS)
    reader, writer = await server.connect(first_request + b"GET /healthz HTTP/1.1\r\nX-Slow: ")
    close_task = asyncio.create_task(wait_until_closed(reader))
    while not close_task.done():
        writer.write(b"x")
        await asyncio.wait([close_task], timeout=0.05)
    close_task.result()


async def test_limit_evicts_oldest_silent_connection(server):
    await server.start(ConnectionLimits(max_connections=3))
    stream_reader = await server.open_stream()
    idle_reader, idle_writer = await server.connect(format_request("/healthz"), until=b"alive")
    silent_reader, _ = await server.connect()
    await server.connect(format_request("/healthz"), until=b"alive")
    await wait_until_closed(silent_reader)
    idle_writer.write(format_request("/healthz"))
    await asyncio.wait_for(idle_reader.readuntil(b"alive"), TIMEOUT)
    await server.assert_stream_open(stream_reader)


async def test_limit_refuses_connection_if_all_are_busy(server):
    await server.start(ConnectionLimits(max_connections=1))
    stream_reader = await server.open_stream()
    refused_reader, _ = await server.connect()
    await wait_until_closed(refused_reader)
    await server.assert_stream_open(stream_reader)
