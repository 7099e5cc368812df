"""Connect to one Redis server, and translate its errors into messages that never include the password."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import hiredis
import redis.exceptions
from redis.asyncio import Redis
from redis.asyncio.connection import AbstractConnection

from store.errors import StoreError, StoreLostError

_log = logging.getLogger(__name__)

REDIS_ERRORS = (redis.exceptions.RedisError, StoreError, TimeoutError)
_MIN_MAJOR_VERSION = 7
_CONNECT_TIMEOUT = 5  # seconds
_SOCKET_TIMEOUT = 30  # seconds
_LOADING_POLL_INTERVAL = 0.1  # seconds


class RedisConnection:
    """A connection pool that is bound to one run of the Redis server at `url`."""

    def __init__(self, url: str) -> None:
        self.run_id = b""  # Redis generates a new one at each start. Empty until the first connection.
        try:
            # from_url, unlike the constructor, never retries a timed-out command.
            self.client: Any = Redis.from_url(
                url,
                protocol=2,
                socket_connect_timeout=_CONNECT_TIMEOUT,
                socket_timeout=_SOCKET_TIMEOUT,
                redis_connect_func=self._on_connect,
            )
            # redis-py validates the URL's options only when it creates a connection.
            if self.client.connection_pool.make_connection().encoder.decode_responses:
                raise ValueError("decode_responses must be off, because the store reads replies as bytes")
        except (TypeError, ValueError, redis.exceptions.RedisError) as error:
            raise StoreError(
                "The Redis URL has an option after '?' that cannot be used. Remove it."
            ) from error

    async def wait_until_loaded(self) -> None:
        """Return once Redis has finished loading its data from disk."""
        if (await self.client.info("persistence")).get("loading"):
            _log.info("Waiting for Redis to load its data.", {"event": "redis_loading"})
            while (await self.client.info("persistence"))["loading"]:
                await asyncio.sleep(_LOADING_POLL_INTERVAL)

    async def _on_connect(self, connection: AbstractConnection) -> None:
        """Initialize a new `connection`, and check the server's version and run id."""
        # redis-py would first encode each of a write's thousands of arguments in Python.
        connection.pack_command = _pack_command  # type: ignore[method-assign, assignment]
        await connection.on_connect()
        await connection.send_command("INFO", "server")
        reply: Any = await connection.read_response()
        server_info = {}
        for line in reply.splitlines():
            name, _, value = line.partition(b":")
            server_info[name] = value
        version = server_info[b"redis_version"].decode()
        run_id = server_info.get(b"run_id", b"none")
        if int(version.partition(".")[0]) < _MIN_MAJOR_VERSION:
            raise StoreError(f"Redis is version {version}. Upgrade it to {_MIN_MAJOR_VERSION} or later.")
        # A restarted Redis may have lost its last writes, so the pool must not reconnect silently.
        if self.run_id not in (b"", run_id):
            raise StoreLostError("Redis has restarted.")
        self.run_id = run_id


@asynccontextmanager
async def connect_to_redis(url: str) -> AsyncIterator[RedisConnection]:
    """Yield a connection to `url` once Redis has loaded. Redis errors in the block become `StoreError`."""
    url_parts = urlsplit(url)
    connection = RedisConnection(url)
    address_without_login = url_parts.netloc.rpartition("@")[2] or url_parts.path
    server_label = f"Redis at {address_without_login}"
    try:
        await connection.wait_until_loaded()
        yield connection
    except redis.exceptions.AuthenticationError as error:
        raise StoreError(
            f"{server_label} refused the login. Use {url_parts.scheme}://:PASSWORD@HOST:PORT."
        ) from error
    except (redis.exceptions.ConnectionError, redis.exceptions.TimeoutError) as error:
        hint = _get_connection_hint(url_parts.scheme, error.__context__)
        raise StoreLostError(f"Cannot reach {server_label}. {hint}") from error
    except redis.exceptions.RedisError as error:
        # Redis echoes the arguments of an unknown command, which may include the password.
        reason = str(error).partition(", with args beginning")[0]
        raise StoreError(f"{server_label} refused a command: {reason}") from error
    finally:
        await connection.client.aclose()


def _pack_command(command: str, *arguments: Any) -> list[bytes]:
    tokens: Any = (*command.split(), *arguments)
    return [hiredis.pack_command(tokens)]


def _get_connection_hint(scheme: str, cause: BaseException | None) -> str:
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"Its certificate failed ({cause.verify_message}). Add ?ssl_ca_certs=FILE to the URL."
    if scheme == "rediss" and isinstance(cause, FileNotFoundError):
        return "A certificate file that the URL names does not exist."
    if isinstance(cause, ConnectionRefusedError | FileNotFoundError):
        return "Start it, or correct --redis."
    return "Check that it is up, and that --redis has rediss:// if it uses TLS and redis:// if not."
