"""What a pipeline publishes and retains after a crash, and its reaction to a lost store."""

import pytest

from recommender.events import Events
from store.errors import StoreLostError
from store.event_log.log import PartitionProgress
from tests.support.pipeline_harness import DAY, FILLER_ITEMS, T0, make_launch, make_purchase


async def test_restart_republishes_nothing(harness):
    """The next list has a higher version, and its `added` is relative to the list before the restart."""
    await harness.start()
    await harness.send(make_purchase("A", "x"), make_purchase("B", "x", "y"))
    published_before = list(harness.published)
    await harness.start()
    await harness.wait_until_idle()
    assert harness.published == published_before

    await harness.send(make_purchase("B", "z"))
    assert harness.get_list("A") == ["y", "z"]
    assert harness.get_latest_message("A")["added"] == ["z"]


async def test_restart_with_smaller_top_republishes(harness):
    await harness.start()
    await harness.send(make_purchase("A", "x"), make_purchase("B", *FILLER_ITEMS))
    await harness.start(top=3)
    await harness.wait_until_idle()
    assert harness.get_list("A") == FILLER_ITEMS[:3]
    assert harness.get_latest_message("A")["added"] == []


async def test_restart_delivers_pending_list(harness, monkeypatch):
    async def fail_to_publish(_lists):
        raise ConnectionError

    await harness.start()
    monkeypatch.setattr(harness, "publish_lists", fail_to_publish)
    with pytest.raises(ConnectionError):
        await harness.send(make_purchase("A", "x"), make_purchase("B", "x", "y"))
    monkeypatch.undo()

    await harness.start()
    await harness.wait_until_idle()
    assert harness.get_list("A") == ["y"]
    assert await harness.store.redis.hlen(harness.store.keys.pending) == 0


async def test_log_retains_events_of_unowned_shards(harness):
    await harness.start(shards=[])
    await harness.ingest(make_purchase("A", "x"))
    await harness.ingest(make_launch("x", T0 - 90 * DAY), kind="items")
    await harness.pipeline.replica.reader.release(await harness.pipeline.log.append_tick())
    for _ in range(2):  # The first start replays the log, and the second loads the checkpoint.
        await harness.start()
        await harness.wait_until_idle()
        assert await harness.get_ratings("A") == {"x": 2.7}
        await harness.trim_log()


async def test_emptied_store_raises_store_lost(harness):
    await harness.start()
    await harness.store.redis.delete(*harness.store.keys)
    with pytest.raises(StoreLostError):
        await harness.pipeline.log.append(Events(), PartitionProgress())
