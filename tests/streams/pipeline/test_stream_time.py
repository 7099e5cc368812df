"""How lagging partitions, the wall clock and a pinned time determine the stream time."""

import time

import pytest

from tests.support.pipeline_harness import DAY, T0, make_launch, make_purchase


async def read_stream_time(harness):
    """Append a tick, and return the store's stream time in Unix seconds."""
    await harness.pipeline.log.append_tick()
    replica = harness.pipeline.replica
    _, stream_time_ms = await replica.reader.retain_from(replica.position)
    return stream_time_ms / 1000


async def expire_idle_timeout(harness):
    """Make the input count as idle, as it does after 5 s without a purchase or a backlog."""
    await harness.store.redis.hset(harness.store.keys.meta, "input_active_at", 0)


async def test_stream_time_waits_for_lagging_partition(harness):
    await harness.start()
    await harness.ingest(make_purchase("A", "x", at=T0), is_lagging=True, partition="slow")
    await harness.ingest(make_purchase("B", "x", at=T0 + 50 * DAY), partition="fast")
    assert await read_stream_time(harness) == T0
    await harness.ingest(make_purchase("A", "x", at=T0 + DAY), partition="slow")
    assert await read_stream_time(harness) == T0 + 50 * DAY


async def test_stream_time_never_exceeds_wall_clock(harness):
    """A purchase dated after the wall clock is still rated."""
    await harness.start(advance_with_wall_clock=True)
    await harness.send(make_purchase("A", "x", at=time.time() + 3600))
    assert time.time() - 60 < await read_stream_time(harness) <= time.time()
    assert await harness.get_ratings("A") == {"x": 3.3}


async def test_stream_time_resets_after_future_pin(harness):
    await harness.start(pinned_time=4_000_000_000)
    await harness.send(make_purchase("A", "x"))
    assert await harness.get_ratings("A") == {"x": 0.7}
    await harness.start()
    await harness.wait_until_idle()
    assert await harness.get_ratings("A") == {"x": 3.3}


async def test_launch_after_import_is_offered_at_once(harness, ranker):
    await harness.start(advance_with_wall_clock=True, ranker=ranker)
    await harness.send(make_purchase("A", "x"))
    await harness.send(make_launch("new", time.time()), kind="items")
    assert harness.get_list("A") == ["new"]


@pytest.mark.parametrize("launch_age", [60, 30 * DAY])
async def test_catalogue_launch_waits_for_end_of_import(harness, launch_age):
    """The catalogue arrives before the history, and again while a partition is lagging."""
    launch = make_launch("new", time.time() - launch_age)
    await harness.start(advance_with_wall_clock=True)
    await harness.ingest(launch, kind="items", partition="items")
    await expire_idle_timeout(harness)
    assert await read_stream_time(harness) == 0

    await harness.ingest(make_purchase("A", "x"), is_lagging=True)
    await harness.ingest(launch, kind="items", partition="items")
    await harness.ingest(make_purchase("B", "x", at=T0 + DAY))
    assert await read_stream_time(harness) == pytest.approx(T0 + DAY, abs=60)

    await expire_idle_timeout(harness)
    assert await read_stream_time(harness) == pytest.approx(launch["launched_at"], abs=120)


async def test_scheduled_launch_advances_stream_time_when_due(harness):
    await harness.start(advance_with_wall_clock=True)
    await harness.ingest(make_purchase("A", "x"))
    await harness.ingest(make_launch("new", time.time() + DAY), kind="items")
    await expire_idle_timeout(harness)
    assert await read_stream_time(harness) == pytest.approx(T0, abs=60)

    await harness.store.redis.hincrby(harness.store.keys.meta, "next_launch", -2 * DAY * 1000)
    assert await read_stream_time(harness) == pytest.approx(time.time(), abs=60)


async def test_launch_does_not_advance_file_import(harness):
    await harness.start()
    await harness.ingest(make_purchase("A", "x"))
    await harness.ingest(make_launch("new", time.time()), kind="items")
    assert await read_stream_time(harness) == T0
