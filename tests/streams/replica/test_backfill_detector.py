"""Which launches are announced when the stream time is still that of an import."""

import time

from tests.support.pipeline_harness import FILLER_ITEMS, make_purchase

COOKS = [f"cook{user}" for user in range(40)]


async def import_history(harness):
    """Start a live pipeline, and import a history in which COOKS have bought a kitchen item."""
    harness.timing.notification_delay = 0.05
    await harness.start(advance_with_wall_clock=True, ranker="blend")
    await harness.send({"item_id": "pan", "categories": ["kitchen"]}, kind="items")
    await harness.send(
        *(make_purchase(user_id, "pan") for user_id in COOKS), make_purchase("z", *FILLER_ITEMS)
    )
    await harness.wait_until_idle()


async def launch_kitchen_item(harness, launch_time):
    """Launch an item at `launch_time`, and return the COOKS whose lists then contain it."""
    await harness.send(
        {"item_id": "wok", "categories": ["kitchen"], "launched_at": launch_time}, kind="items"
    )
    return {user_id for user_id in COOKS if "wok" in harness.get_list(user_id)}


async def test_launch_after_import_is_announced(harness):
    await import_history(harness)
    user_ids = await launch_kitchen_item(harness, time.time())
    assert user_ids
    notified = {(message["user_id"], message["reason"]) for message in harness.notifications}
    assert notified == {(user_id, "launch") for user_id in user_ids}


async def test_launch_before_import_is_not_announced(harness):
    await import_history(harness)
    assert await launch_kitchen_item(harness, time.time() - 7200)
    assert harness.notifications == []
