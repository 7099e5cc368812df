"""Shard ownership: when an owner publishes during a backlog, and how several owners cooperate."""

import asyncio

from tests.support.pipeline_harness import ALL_SHARDS, PipelineHarness, make_purchase, poll_until


async def test_short_backlog_delays_publishing(harness):
    await harness.start()
    await harness.wait_until_idle()
    await harness.ingest(make_purchase("A", "x"), make_purchase("B", "x", "y"), is_lagging=True)
    await asyncio.sleep(0.1)
    await harness.send(make_purchase("A", "y"))
    published = sorted((message["user_id"], message["items"]) for message in harness.published)
    assert published == [("A", []), ("B", [])]


async def test_long_backlog_still_publishes_lists(harness):
    harness.timing.backlog_timeout = 0.05
    await harness.start()
    await harness.ingest(make_purchase("A", "x"), make_purchase("B", "x", "y"), is_lagging=True)
    await poll_until(lambda: len(harness.published) >= 2, timeout=10)
    assert harness.get_list("A") == ["y"]


async def test_two_owners_partition_users(harness):
    """Each user's list is published by exactly one owner, and is ranked against the users of both."""
    user_ids = [f"u{user}" for user in range(40)]
    other = PipelineHarness(harness.url, harness.prefix)
    await harness.start(shards=ALL_SHARDS[0::2])
    await other.start(shards=ALL_SHARDS[1::2])
    purchases = [make_purchase(user_id, "x") for user_id in user_ids]
    await harness.send(*purchases, make_purchase("a-neighbour", "x", "y"))
    await other.wait_until_idle()
    await other.stop()

    own_user_ids = {message["user_id"] for message in harness.published}
    other_user_ids = {message["user_id"] for message in other.published}
    assert own_user_ids
    assert other_user_ids
    assert sorted([*own_user_ids, *other_user_ids]) == sorted([*user_ids, "a-neighbour"])
    for user_id in user_ids:
        owner = harness if user_id in own_user_ids else other
        assert owner.get_list(user_id) == ["y"]


async def test_fenced_owners_late_list_triggers_resend(harness, monkeypatch):
    """The current list is published again after the stale one, so compaction retains the current one."""
    successor = PipelineHarness(harness.url, harness.prefix)
    successor.published = harness.published  # They publish to the same topic.
    publish_started = asyncio.Event()
    resume_publish = asyncio.Event()

    async def publish_after_resume(lists):
        publish_started.set()
        await resume_publish.wait()
        await PipelineHarness.publish_lists(harness, lists)

    await harness.start()
    monkeypatch.setattr(harness, "publish_lists", publish_after_resume)
    await harness.ingest(make_purchase("A", "x"), make_purchase("B", "x", "y"))
    await publish_started.wait()
    await successor.start()
    await successor.send(make_purchase("A", "y"))
    resume_publish.set()
    await harness.pipeline.shard_manager.assign_shards([])
    await successor.wait_until_idle()
    await successor.stop()

    messages = [message for message in harness.published if message["user_id"] == "A"]
    assert messages[-1] == successor.get_latest_message("A")
    assert successor.get_list("A") == []
