"""The format version and identity checks of a store."""

import asyncio

import pytest

from store.core.store import open_store
from store.errors import StoreError, StoreLostError
from store.event_log.log import EventLog
from tools.redis import create_redis_server


async def test_open_store_rejects_other_format(store, redis_url, prefix):
    await store.redis.hset(store.keys.meta, "format", 3)
    with pytest.raises(StoreError, match="format 3"):
        async with open_store(redis_url, prefix):
            pass


async def test_redis_restart_raises_store_lost(tmp_path):
    server = create_redis_server(tmp_path)

    async def append_after_restart(url):
        async with open_store(url, "p") as store:
            server.stop()
            server.start()
            await asyncio.sleep(0.05)  # The pool detects the closed socket, and would reconnect silently.
            await EventLog(store).append_tick()

    with server as url, pytest.raises(StoreLostError):
        await append_after_restart(url)
