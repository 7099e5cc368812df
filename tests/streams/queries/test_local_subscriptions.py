"""In-process subscriptions to lists and notifications."""

import asyncio

from store.tables.notifications import UserMessage
from streams.queries import local_subscriptions
from streams.queries.local_subscriptions import LocalSubscriptions
from tests.support.pipeline_harness import PipelineHarness


async def test_slow_listener_is_dropped_and_freed(monkeypatch):
    monkeypatch.setattr(local_subscriptions, "_MAX_BUFFERED_BYTES", 100)
    sink = PipelineHarness("", "")
    subscriptions = LocalSubscriptions(sink)
    notification = UserMessage("A", b'"' + b"x" * 38 + b'"')
    async with (
        subscriptions.subscribe("notifications") as slow_listener,
        subscriptions.subscribe("notifications") as fast_listener,
    ):
        for _ in range(5):
            await subscriptions.send_notifications([notification])
            assert await anext(fast_listener) == [notification]
        assert slow_listener._buffer == []
        assert await asyncio.wait_for(anext(slow_listener, "ended"), 5) == "ended"
