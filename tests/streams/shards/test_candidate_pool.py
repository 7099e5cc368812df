"""Two leases that share the notification caps through Redis."""

import asyncio
import time

import pytest

from recommender import Settings
from recommender.events import DAY, HOUR
from recommender.index.index import Index
from recommender.notification_settings import NotificationSettings
from store.core.leases import Lease
from store.core.store import open_store
from streams.common.metrics import Metrics
from streams.common.timing import PipelineTiming
from streams.shards.candidate_pool import Candidate, CandidatePool
from tests.support.pipeline_harness import ALL_SHARDS, T0

NOW = T0 * 1000
EVENT_POSITION = 100


@pytest.fixture
def timing():
    return PipelineTiming()


@pytest.fixture
async def pools(redis_url, prefix, timing):
    """Two pools with an item cap of 3 and a total cap of 4."""
    settings = NotificationSettings(notify_item_cap=3, notify_total_cap=4)
    index = Index(Settings(ranker="paper"))
    index.add_items(["a", "b"])
    async with open_store(redis_url, prefix) as store:
        leases = [await Lease.claim(store, ALL_SHARDS[start::2]) for start in range(2)]
        yield [CandidatePool(lease, index, settings, timing, Metrics(), lambda _: True) for lease in leases]


def add_candidates(pool, item, strengths):
    """Add a candidate for each of `strengths`, which are integers and serve as user indexes too."""
    for strength in strengths:
        pool.add_candidate(Candidate(strength, item, 0, strength, time.monotonic(), EVENT_POSITION, 0, 0))


async def pop_granted_strengths(pool, now=NOW):
    return [candidate.strength for candidate in await pool.pop_granted_candidates(EVENT_POSITION, now)]


async def test_strongest_of_all_workers_are_granted(pools):
    """The first worker waits for the second one's scan, and concurrent reservations stay within the caps."""
    first, second = pools
    add_candidates(first, 0, [10, 20, 70])
    add_candidates(first, 1, [5, 30])
    await first.store_summary(EVENT_POSITION)
    await second.store_summary(EVENT_POSITION - 1)
    assert await pop_granted_strengths(first) == []

    add_candidates(second, 0, [40, 50, 60])
    await second.store_summary(EVENT_POSITION)
    assert await asyncio.gather(*map(pop_granted_strengths, pools)) == [[70, 30], [60, 50]]

    add_candidates(second, 1, [90])
    assert await pop_granted_strengths(second) == []
    add_candidates(second, 1, [90])
    assert await pop_granted_strengths(second, NOW + DAY + HOUR) == [90]


async def test_concurrent_ties_stay_within_cap(pools):
    for pool in pools:
        add_candidates(pool, 0, [1000, 1001, 1002])
        await pool.store_summary(EVENT_POSITION)
    assert sum(map(len, await asyncio.gather(*map(pop_granted_strengths, pools)))) == 3


async def test_stalled_worker_delays_until_timeout(pools, timing):
    first, second = pools
    add_candidates(first, 0, [1])
    await second.store_summary(0)
    assert await pop_granted_strengths(first) == []
    timing.notification_collection_timeout = 0
    assert await pop_granted_strengths(first) == [1]
