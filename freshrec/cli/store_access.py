"""Open the store that a command's `--data-dir` or `--redis` selects."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from freshrec.settings.app import AppSettings
from store.core.store import Store, open_store
from store.embedded.server import attach_or_start_redis, run_embedded_redis


def open_redis(
    settings: AppSettings, data_dir: Path | None, *, exclusive: bool = False
) -> AbstractContextManager[str]:
    """Return a context manager that yields the URL of the Redis on `data_dir`, or else `settings.redis`.

    By default `data_dir` must hold a store, and a Redis that is running on it is shared. If `exclusive`,
    the directory is created if necessary, and no other process may be using it.
    """
    if data_dir is None:
        return nullcontext(settings.redis)
    if exclusive:
        return run_embedded_redis(data_dir)
    return attach_or_start_redis(data_dir)


def run_with_store[Result](
    settings: AppSettings, data_dir: Path | None, operation: Callable[[Store], Awaitable[Result]]
) -> Result:
    """Return the result of `operation` on the store that `open_redis` selects, in a new event loop.

    Raises `StoreError` if the store does not exist or Redis fails.
    """

    async def run_operation(redis_url: str) -> Result:
        async with open_store(redis_url, settings.prefix, create=False) as store:
            return await operation(store)

    # Starting Redis blocks, so it happens outside the event loop, where Ctrl-C can interrupt it.
    with open_redis(settings, data_dir) as redis_url:
        return asyncio.run(run_operation(redis_url))
