"""The lock around the ranker."""

import asyncio
import threading

from recommender.index.index import Index
from recommender.settings import Settings
from streams.common.concurrency import cancel_tasks
from streams.replica.guarded_ranker import GuardedRanker


async def test_cancellation_keeps_lock_until_thread_ends(monkeypatch):
    """A query may be waiting for the lock, and would share the scratch buffers of the running kernel."""
    guarded_ranker = GuardedRanker(Index(Settings(ranker="paper")))
    thread_started = threading.Event()
    thread_may_end = threading.Event()

    def block_thread():
        thread_started.set()
        thread_may_end.wait(10)

    async def acquire_lock():
        async with guarded_ranker.lock():
            return thread_may_end.is_set()

    async with guarded_ranker.lock() as locked:
        monkeypatch.setattr(locked.ranker, "apply_index_changes", block_thread)
    round_task = asyncio.create_task(guarded_ranker.apply_index_changes())
    await asyncio.to_thread(thread_started.wait)
    query_task = asyncio.create_task(acquire_lock())
    asyncio.get_running_loop().call_later(0.3, thread_may_end.set)  # after several cancellations
    await cancel_tasks([round_task])
    assert round_task.cancelled()
    assert await query_task
