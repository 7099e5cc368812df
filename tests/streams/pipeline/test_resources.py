"""Resource limits: the store's size, Redis's memory limit, and very large items and users."""

import asyncio
from collections import Counter
from functools import partial

import pytest

from store.errors import StoreError
from streams.shards.checkpoint import MAX_FIELDS_PER_WRITE
from tests.support.pipeline_harness import (
    DAY,
    FILLER_ITEMS,
    T0,
    PipelineHarness,
    make_launch,
    make_purchase,
    poll_until,
)
from tools.redis import create_redis_server

BYTES_PER_INTERACTION = 13


@pytest.fixture
async def isolated_harness(tmp_path):
    """A harness on its own Redis server, so that the test can reconfigure the server and count its keys."""
    with create_redis_server(tmp_path) as url:
        harness = PipelineHarness(url, "p")
        yield harness
        await harness.stop()


def record_script_calls(harness, monkeypatch):
    """Return a list that receives the arguments of every later Lua script call."""
    calls = []
    run_script = harness.store.run_script

    async def record_and_run_script(script, *arguments):
        calls.append(arguments)
        return await run_script(script, *arguments)

    monkeypatch.setattr(harness.store, "run_script", record_and_run_script)
    return calls


async def test_store_size_is_bounded_with_retention(isolated_harness, ranker):
    """With the same 40 buyers every day, the key count, rows, interactions and log stop growing."""
    harness = isolated_harness
    await harness.start(ranker=ranker, retention=5)
    redis = harness.store.redis
    keys = harness.store.keys
    daily_sizes = []
    for day in range(24):
        purchases = [
            make_purchase(f"u{user}", *FILLER_ITEMS[user % 7 :][:5], at=T0 + day * DAY) for user in range(40)
        ]
        await harness.send(*purchases)
        # Trim with the reader still registered. `trim_log` would delete the `readers` key, which the
        # maintenance loop recreates every second, so the key count would depend on timing.
        replica = harness.pipeline.replica
        await replica.reader.retain_from(replica.position)
        assert await redis.xlen(keys.log) <= 2
        interaction_bytes = sum(map(len, await redis.hvals(keys.facts)))
        daily_sizes.append((await redis.dbsize(), await redis.hlen(keys.rows), interaction_bytes))
    assert len(set(daily_sizes[10:])) == 1


async def test_mass_rerating_does_not_delay_buyer(harness, monkeypatch):
    """An item with 100,000 buyers crosses a launch boundary, and their rows are saved in bounded writes."""
    await harness.start(ranker="trending")
    await harness.send(make_launch("hit", T0 - 29 * DAY), kind="items")
    await harness.send(*(make_purchase(f"u{user}", "hit") for user in range(100_000)))
    script_calls = record_script_calls(harness, monkeypatch)
    stale_row_counts = []
    publish_lists = harness.publish_lists

    async def count_stale_rows_and_publish(lists):
        if any(outgoing.user_id == "buyer" for outgoing in lists):
            norm_counts = Counter(await harness.store.redis.hvals(harness.store.keys.norms))
            stale_row_counts.append(norm_counts[b"3.3000000000000003"] + norm_counts[b"3.3"])
        await publish_lists(lists)

    monkeypatch.setattr(harness, "publish_lists", count_stale_rows_and_publish)
    await harness.send(make_purchase("buyer", "hit", "hit", at=T0 + 2 * DAY))
    assert stale_row_counts[0] > 90_000, "the buyer's list must be published before the rows are saved"
    assert set(map(float, await harness.store.redis.hvals(harness.store.keys.norms))) == {3.0}
    assert max(map(len, script_calls)) < 10 * MAX_FIELDS_PER_WRITE


async def test_large_account_is_contained(harness, ranker, monkeypatch):
    """A shared account neither dominates other users' lists nor is saved after each purchase."""
    kiosk_items = [*(f"i{item}" for item in range(5000)), *FILLER_ITEMS]
    kiosk_purchases = [make_purchase("kiosk", *kiosk_items, at=T0 - day * DAY) for day in range(10)]
    # Each ordinary user buys only from the even or only from the odd filler items.
    item_clusters = [FILLER_ITEMS[0::2], FILLER_ITEMS[1::2]]
    ordinary_purchases = []
    for user in range(200):
        item_ids = item_clusters[user % 2]
        ordinary_purchases.append(
            make_purchase(f"u{user}", *item_ids[user % 3 :: 3], *item_ids[user % 5 :: 5])
        )
    await harness.start(ranker=ranker)
    await harness.send(*kiosk_purchases, *ordinary_purchases)
    for user in range(200):
        assert set(harness.get_list(f"u{user}")[:5]) <= set(item_clusters[user % 2])

    def is_published(user_id):
        return any(message["user_id"] == user_id for message in harness.published[-300:])

    def is_large_write(arguments):
        return any(isinstance(argument, bytes) and len(argument) > 600_000 for argument in arguments)

    harness.timing.large_account_period = 3600
    script_calls = record_script_calls(harness, monkeypatch)
    round_count = 20
    for round_index in range(round_count):
        user_id = f"new{round_index}"
        time = T0 + round_index + 1
        await harness.ingest(
            make_purchase("kiosk", "i1", at=time), make_purchase(user_id, FILLER_ITEMS[0], at=time)
        )
        await poll_until(partial(is_published, user_id), interval=0.002)
    assert sum(map(is_large_write, script_calls)) <= 1

    # The unsaved purchases survive trimming and a restart.
    await harness.trim_log()
    await harness.start(ranker=ranker)
    await harness.wait_until_idle()
    interaction_count = len(kiosk_purchases) * len(kiosk_items) + round_count
    stored_bytes = await harness.store.redis.hstrlen(harness.store.keys.facts, "kiosk")
    assert stored_bytes == BYTES_PER_INTERACTION * interaction_count


@pytest.mark.parametrize("free_bytes", [-200_000, 600_000])
async def test_pipeline_resumes_after_redis_out_of_memory(isolated_harness, free_bytes, caplog):
    """No event is lost or counted twice."""
    harness = isolated_harness
    user_ids = [f"u{user}" for user in range(6000)]
    await harness.start()
    await harness.send(make_purchase("first", *FILLER_ITEMS))
    redis = harness.store.redis
    keys = harness.store.keys
    used_bytes = (await redis.info("memory"))["used_memory"]
    await redis.config_set("maxmemory", used_bytes + free_bytes)

    async def ingest_purchases():
        for start in range(0, len(user_ids), 50):
            batch_user_ids = user_ids[start : start + 50]
            await harness.ingest(*(make_purchase(user_id, *FILLER_ITEMS[:20]) for user_id in batch_user_ids))
            await asyncio.sleep(0.005)

    ingest_task = asyncio.create_task(ingest_purchases())
    await poll_until(lambda: "out of memory" in caplog.text, interval=0.05)
    assert await redis.hlen(keys.lists) < len(user_ids)
    assert await redis.hlen(keys.rows) == await redis.hlen(keys.norms)

    await redis.config_set("maxmemory", 0)
    await ingest_task
    await harness.wait_until_idle()
    user_counts_by_size = Counter(map(len, await redis.hvals(keys.facts)))
    assert user_counts_by_size == {BYTES_PER_INTERACTION * 20: 6000, BYTES_PER_INTERACTION * 30: 1}
    assert {message["user_id"] for message in harness.published} == {"first", *user_ids}
    assert await redis.hget(keys.meta, "accepted") == b"6001"


async def test_eviction_policy_fails_running_and_new_pipeline(isolated_harness):
    await isolated_harness.start()
    await isolated_harness.store.redis.config_set("maxmemory-policy", "allkeys-lru")
    with pytest.raises(StoreError, match="set to evict"):
        await isolated_harness.wait_for_failure()
    with pytest.raises(StoreError, match="set to evict"):
        await isolated_harness.start()
