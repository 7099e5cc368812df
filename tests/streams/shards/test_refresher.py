"""Deferral of the minor list changes that a full scan finds, and republication after a ban."""

from types import SimpleNamespace

import pytest

from recommender.policies.deferral import compute_idle_timeout
from tests.support.pipeline_harness import FILLER_ITEMS, make_purchase, poll_until

INITIAL_LIST = FILLER_ITEMS[:10]
# This purchase replaces only the last item in the inactive user's list.
MINOR_PURCHASE = make_purchase("c", FILLER_ITEMS[20])
UPDATED_LIST = [*FILLER_ITEMS[:9], FILLER_ITEMS[20]]


async def start_with_inactive_user(harness):
    """Return a namespace whose `compute` function the pipeline uses for its idle timeout."""
    idle_timeout = SimpleNamespace(compute=compute_idle_timeout)
    harness.timing.compute_idle_timeout = lambda list_count: idle_timeout.compute(list_count)
    await harness.start()
    await harness.send(
        make_purchase("inactive", "x"),
        make_purchase("a", *FILLER_ITEMS),
        make_purchase("b", *FILLER_ITEMS[:9]),
    )
    return idle_timeout


async def test_minor_change_is_deferred_until_idle(harness):
    idle_timeout = await start_with_inactive_user(harness)
    assert harness.get_list("inactive") == INITIAL_LIST

    idle_timeout.compute = lambda _: 3600
    await harness.ingest(MINOR_PURCHASE)
    await poll_until(lambda: harness.pipeline.shard_manager.processor.has_deferred_work, timeout=10)
    assert harness.get_list("inactive") == INITIAL_LIST

    idle_timeout.compute = compute_idle_timeout
    await harness.wait_until_idle()
    assert harness.get_list("inactive") == UPDATED_LIST


async def test_idle_timeout_depends_on_deferred_count(harness):
    """After a full scan, the timeout is computed from the deferred lists, and not from all four users."""
    idle_timeout = await start_with_inactive_user(harness)
    idle_timeout.compute = lambda list_count: 3600 if list_count > 3 else 0.25
    await harness.send(MINOR_PURCHASE)
    assert harness.get_list("inactive") == UPDATED_LIST


@pytest.mark.parametrize("scenario", ["running", "sold_out", "restarted"])
async def test_list_with_banned_cause_is_republished(harness, scenario):
    """The items stay the same. Banning a sold-out item does not change the index's revision."""

    def get_causes():
        return {item.get("because") for item in harness.get_latest_message("A")["items"]}

    await harness.start(ranker="blend")
    await harness.send(make_purchase("A", "x"), make_purchase("B", "x", "y"))
    if scenario == "sold_out":
        await harness.send({"item_id": "x", "available": False}, kind="items")
    assert get_causes() == {"x"}

    if scenario == "restarted":
        await harness.start(ranker="blend", shards=[])
    await harness.ingest({"item_id": "x", "recommendable": False}, kind="items")
    if scenario == "restarted":
        await harness.start(ranker="blend")
    await harness.wait_until_idle()
    assert harness.get_list("A") == ["y"]
    assert get_causes() == {None}
