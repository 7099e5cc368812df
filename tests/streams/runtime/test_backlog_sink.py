"""What happens to messages while an output is blocked, when it resumes, and after a restart."""

import asyncio
from contextlib import asynccontextmanager

import orjson
import pytest

from store.core.store import open_store
from store.tables.lists import OutgoingList
from store.tables.notifications import UserMessage
from store.tables.output_backlog import BacklogState, read_backlog_state
from streams.common.concurrency import cancel_tasks
from streams.runtime.backlog_sink import BacklogSink


class BlockingSink:
    """Records messages once `is_readable` is set."""

    def __init__(self):
        self.is_readable = asyncio.Event()
        self.lists = []
        self.notifications = []

    async def publish_lists(self, lists):
        await self.is_readable.wait()
        self.lists += [
            (user_id, message and orjson.loads(message)["version"]) for user_id, _, message in lists
        ]

    async def send_notifications(self, notifications):
        await self.is_readable.wait()
        self.notifications += [notification.user_id for notification in notifications]


@pytest.fixture
async def store(redis_url, prefix):
    async with open_store(redis_url, prefix) as store:
        yield store


@pytest.fixture
def output():
    return BlockingSink()


@asynccontextmanager
async def run_sink(store, output):
    """Yield a `BacklogSink`. Leaving the context saves nothing, as in a crash."""
    sink = BacklogSink(store, output, write_timeout=0.01)
    await sink.load_backlog()
    tasks = [asyncio.create_task(loop) for loop in sink.create_loops()]
    try:
        yield sink
    finally:
        await cancel_tasks(tasks)


async def publish_list(store, sink, user_id, version):
    message = orjson.dumps({"version": version})
    await store.redis.hset(store.keys.lists, user_id, message)
    await sink.publish_lists([OutgoingList(user_id, version, message)])


async def publish_tombstone(store, sink, user_id, version):
    await store.redis.hdel(store.keys.lists, user_id)
    await sink.publish_lists([OutgoingList(user_id, version, None)])


async def test_resumed_output_gets_latest_messages(store, output):
    async with run_sink(store, output) as sink:
        for version, user_id in enumerate("ABABC", start=1):
            await publish_list(store, sink, user_id, version)
        for user_id in "ABC":
            await sink.send_notifications([UserMessage(user_id, b"{}")])
        await publish_tombstone(store, sink, "C", 6)
        output.is_readable.set()
        await sink.wait_until_written(None)
    assert output.lists[0] == ("A", 1)
    assert sorted(output.lists[1:]) == [("A", 3), ("B", 4), ("C", None)]
    assert output.notifications == ["A", "B"]


async def test_next_run_writes_lists_and_reports_losses(store, output, caplog):
    await store.redis.hset(store.keys.lists, "written", b'{"version": 1}')
    async with run_sink(store, output) as sink:
        await publish_list(store, sink, "A", 2)
        await publish_list(store, sink, "B", 3)
        await publish_tombstone(store, sink, "C", 4)
        await sink.send_notifications([UserMessage("A", b"{}")])
    output.is_readable.set()
    async with run_sink(store, output) as sink:
        await sink.wait_until_written(None)
        await sink.save_backlog()
    assert sorted(output.lists) == [("A", 2), ("B", 3)]
    assert "may have lost tombstones" in caplog.text
    assert "may have lost notifications" in caplog.text
    assert await read_backlog_state(store) == BacklogState()


async def test_stop_returns_notifications_to_outbox(store, output):
    async with run_sink(store, output) as sink:
        await sink.send_notifications([UserMessage("A", b"{}")])
    await sink.save_backlog()
    assert await store.redis.hgetall(store.keys.outbox) == {b"A": b"{}"}
    assert await read_backlog_state(store) == BacklogState()
