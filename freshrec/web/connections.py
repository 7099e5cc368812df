"""Bound the number of HTTP connections, and the time that one may stay open without a running request."""

import asyncio
import resource
import time
from collections.abc import Callable
from itertools import chain, takewhile
from typing import NamedTuple, cast

from aiohttp import web
from aiohttp.typedefs import Handler

_MAX_CONNECTIONS = 2048
# Redis and Kafka need descriptors too, and asyncio accepts a whole listen backlog before any is closed.
_DESCRIPTORS_PER_CONNECTION = 4
_CHECKS_PER_TIMEOUT = 20


class ConnectionLimits(NamedTuple):
    """Timeouts are in seconds. Neither applies while a handler runs, so event streams stay open."""

    max_connections: int = _MAX_CONNECTIONS
    first_request_timeout: float = 20.0  # from accepting a connection to the end of its first headers
    # From a handler's return until the client has read the response and sent the next headers. It exceeds
    # the 60 s after which common proxies close an idle connection, so that they close it first.
    idle_timeout: float = 75.0


def reserve_descriptors() -> int:
    """Raise the soft limit on open files if necessary, and return the connections that it allows."""
    required_count = _MAX_CONNECTIONS * _DESCRIPTORS_PER_CONNECTION
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= required_count:
        return _MAX_CONNECTIONS
    soft_limit = required_count if hard_limit == resource.RLIM_INFINITY else min(required_count, hard_limit)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    return soft_limit // _DESCRIPTORS_PER_CONNECTION


class ConnectionLimiter:
    """Enforces `limits` on the connections of `create_protocol`. `track_request` must be a middleware."""

    def __init__(self, limits: ConnectionLimits) -> None:
        self._limits = limits
        # Each connection is in one of these. The values are `time.monotonic` deadlines, in ascending order.
        self._new: dict[asyncio.Transport, float] = {}
        self._idle: dict[asyncio.Transport, float] = {}
        self._busy: set[asyncio.Transport] = set()

    def create_protocol(self, create_http_protocol: Callable[[], asyncio.Protocol]) -> asyncio.Protocol:
        """Return a protocol that reports its connection to this limiter, and delegates to an HTTP one."""
        return _TrackedProtocol(self, create_http_protocol())

    @web.middleware
    async def track_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Exempt the connection of `request` from timeouts and eviction while `handler` runs."""
        transport = request.transport
        if transport is None or not (self._idle.pop(transport, None) or self._new.pop(transport, None)):
            return await handler(request)  # The connection is already closed.
        self._busy.add(transport)
        try:
            return await handler(request)
        finally:
            if transport in self._busy:
                self._busy.remove(transport)
                self._idle[transport] = time.monotonic() + self._limits.idle_timeout

    async def close_expired_connections(self) -> None:
        """Close each connection soon after its deadline. Run until cancelled."""
        while True:
            await asyncio.sleep(self._limits.first_request_timeout / _CHECKS_PER_TIMEOUT)
            for deadlines in (self._new, self._idle):
                expired = takewhile(lambda entry: entry[1] <= time.monotonic(), deadlines.items())
                for transport, _ in list(expired):
                    self._abort_connection(transport)

    def add_connection(self, transport: asyncio.Transport) -> None:
        """Track `transport`. At the limit, close the oldest silent connection, or else the oldest idle one.

        Silent connections thus cannot lock clients out. If all are busy, `transport` itself is closed.
        """
        if len(self._new) + len(self._idle) + len(self._busy) >= self._limits.max_connections:
            evicted_transport = next(chain(self._new, self._idle), transport)
            self._abort_connection(evicted_transport)
            if evicted_transport is transport:
                return
        self._new[transport] = time.monotonic() + self._limits.first_request_timeout

    def remove_connection(self, transport: asyncio.Transport) -> None:
        """Stop tracking `transport`."""
        self._new.pop(transport, None)
        self._idle.pop(transport, None)
        self._busy.discard(transport)

    def _abort_connection(self, transport: asyncio.Transport) -> None:
        self.remove_connection(transport)
        transport.abort()  # close() would wait to flush the write buffer, which the client may never read.


class _TrackedProtocol(asyncio.Protocol):
    def __init__(self, limiter: ConnectionLimiter, http_protocol: asyncio.Protocol) -> None:
        self._limiter = limiter
        self._http_protocol = http_protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._http_protocol.connection_made(transport)
        self._limiter.add_connection(self._transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._limiter.remove_connection(self._transport)
        self._http_protocol.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._http_protocol.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http_protocol.eof_received()

    def pause_writing(self) -> None:
        self._http_protocol.pause_writing()

    def resume_writing(self) -> None:
        self._http_protocol.resume_writing()
