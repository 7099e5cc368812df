"""Failures that users of recommenders commonly report, each tested with every ranker over a real Redis."""

import asyncio
import random

import pytest

from tests.support.pipeline_harness import (
    DAY,
    FILLER_ITEMS,
    T0,
    PipelineHarness,
    drop_list,
    make_launch,
    make_purchase,
    make_refund,
)


@pytest.fixture
async def harness(harness, ranker):
    """The shared `harness` fixture, started with each ranker in turn."""
    await harness.start(ranker=ranker)
    return harness


async def test_neighbour_purchase_updates_inactive_user(harness, ranker):
    await harness.send(
        make_purchase("A", "x"), make_purchase("B", "x"), make_purchase("other", *FILLER_ITEMS)
    )
    assert "y" not in harness.get_list("A")

    await harness.send(make_purchase("B", "y", at=T0 + 60))
    message = harness.get_latest_message("A")
    assert message["added"] == ["y"]
    assert message["items"][0]["item_id"] == "y"
    assert message["items"][0]["reason"] == ("bought_together" if ranker == "blend" else "neighbours")


async def test_new_item_is_recommended_after_one_sale(harness):
    await harness.send(
        make_purchase("A", "x"), make_purchase("B", "x"), make_purchase("other", *FILLER_ITEMS)
    )
    await harness.send(make_launch("z", T0 + 30), kind="items")
    await harness.send(make_purchase("B", "z", at=T0 + 60))
    assert harness.get_list("A")[0] == "z"


async def test_first_purchase_yields_full_list(harness):
    await harness.send(make_purchase("other", *FILLER_ITEMS))
    await harness.send(make_purchase("newcomer", "something-nobody-else-bought"))
    assert harness.get_list("newcomer") == FILLER_ITEMS[:10]
    assert harness.get_latest_message("newcomer")["added"] == FILLER_ITEMS[:10]


async def test_stored_rows_age_without_events(harness, ranker):
    """A purchase crosses the 30-day boundary 2 s later, as the stream time follows the wall clock."""
    initial_rating = 1 if ranker == "pure" else 3.3
    aged_rating = 1 if ranker == "pure" else 2.0
    await harness.start(ranker=ranker, advance_with_wall_clock=True)
    await harness.send(make_purchase("A", "x", at=T0 - 30 * DAY + 2), make_purchase("B", "y", at=T0))
    user_state = await harness.inspect_user("A")
    assert user_state["ratings"] == {"x": initial_rating}
    assert user_state["norm"] == pytest.approx(initial_rating)

    async def has_aged():
        is_past_boundary = harness.pipeline.replica.index.stream_time >= (T0 + 2) * 1000
        return is_past_boundary and await harness.get_ratings("A") == {"x": aged_rating}

    async with asyncio.timeout(15):
        while not await has_aged():
            await asyncio.sleep(0.05)
    assert (await harness.inspect_user("A"))["norm"] == pytest.approx(aged_rating)


@pytest.mark.parametrize("repeats", [False, True])
async def test_purchased_item_stays_only_with_repeats(harness, ranker, repeats):
    await harness.start(ranker=ranker, repeats=repeats)
    await harness.send(make_purchase("A", "x"), make_purchase("B", "x", *FILLER_ITEMS))
    top_item_id = harness.get_list("A")[0]
    await harness.send(make_purchase("A", top_item_id, at=T0 + 60))
    assert (top_item_id in harness.get_list("A")) == repeats
    assert len(harness.get_list("A")) == 10


async def test_list_stays_full_after_exclusions(harness):
    """The user owns the ten best items, and three of the next are then withdrawn."""
    owned_items = FILLER_ITEMS[:10]
    unowned_items = FILLER_ITEMS[10:25]
    await harness.send(
        make_purchase("A", *owned_items),
        make_purchase("B", *owned_items, *unowned_items),
        make_purchase("C", *owned_items),
    )
    initial_list = harness.get_list("A")
    assert len(set(unowned_items).intersection(initial_list)) == 10

    withdrawn_items = initial_list[:3]
    withdrawals = [{"item_id": item_id, "recommendable": False} for item_id in withdrawn_items]
    await harness.send(*withdrawals, kind="items")
    remaining_items = set(unowned_items) - set(withdrawn_items)
    assert len(remaining_items.intersection(harness.get_list("A"))) == 10


async def test_unchanged_list_is_not_republished(harness):
    await harness.send(make_purchase("A", "x"), make_purchase("B", "x", *FILLER_ITEMS))
    published_before = list(harness.published)
    for second in range(10):
        await harness.send(make_purchase("A", "x", at=T0 + second))
    assert harness.published == published_before
    assert len(published_before) == 2


async def test_item_is_recommended_from_launch_time(harness):
    """A launched item needs no sale, and a sale does not bring a future launch forward."""
    await harness.send(make_launch("new", T0 - DAY), make_launch("next-week", T0 + 7 * DAY), kind="items")
    await harness.send(make_purchase("A", "x"), make_purchase("B", "x", "next-week"))
    assert harness.get_list("A") == ["new"]
    await harness.send(make_purchase("A", "x", at=T0 + 7 * DAY))
    assert harness.get_list("A") == ["next-week", "new"]


async def test_cold_start_publishes_after_first_purchase(harness):
    await harness.wait_until_idle()
    await harness.send(make_launch("x", T0), make_launch("y", T0), kind="items")
    assert harness.published == []
    assert await harness.inspect_user("A") is None

    await harness.send(make_purchase("A", "x"))
    assert harness.get_list("A") == ["y"]
    assert harness.rejections == []


async def test_launch_time_defaults_to_first_sale(harness, ranker):
    """A launch event that arrives after the sale replaces that default."""
    await harness.send(make_purchase("A", "never", "late"))
    await harness.send(
        make_launch("late", T0 - 90 * DAY), {"item_id": "never", "title": "No date"}, kind="items"
    )
    expected = {"late": 1, "never": 1} if ranker == "pure" else {"late": 2.7, "never": 3.3}
    assert await harness.get_ratings("A") == expected


async def test_shuffled_duplicate_events_give_same_state(harness, ranker):
    rng = random.Random(5)
    rows = [
        (f"u{rng.randrange(12)}", rng.choice(FILLER_ITEMS), T0 + rng.randrange(90) * DAY) for _ in range(150)
    ]
    events = [make_purchase(user_id, item_id, at=time) for user_id, item_id, time in rows]
    events += [make_refund(user_id, item_id, time + DAY) for user_id, item_id, time in rows[:30]]
    await harness.send(*events)

    other = PipelineHarness(harness.url, f"{harness.prefix}-shuffled")
    await other.start(ranker=ranker)
    shuffled_events = rng.sample(events * 2, len(events) * 2)
    for start in range(0, len(shuffled_events), 20):
        await other.ingest(*shuffled_events[start : start + 20])
    await other.wait_until_idle()

    for user_id in {user_id for user_id, _, _ in rows}:
        user_state = await harness.inspect_user(user_id)
        assert user_state is not None
        assert drop_list(user_state) == drop_list(await other.inspect_user(user_id))
        # The weights of `blend` depend on arrival order. tests/recommender/blend tests it with fixed weights.
        if ranker != "blend":
            assert harness.get_list(user_id) == other.get_list(user_id)
    await other.stop()


async def test_refund_after_restart_keeps_earlier_purchase(harness, ranker):
    await harness.send(make_purchase("A", "x", at=T0 - 40 * DAY), make_purchase("A", "x"))
    await harness.trim_log()
    entry_count = await harness.store.redis.xlen(harness.store.keys.log)
    assert entry_count <= 1, "the restart must load the checkpoint, and not replay the log"

    await harness.start(ranker=ranker)
    await harness.send(make_refund("A", "x", T0 + 60))
    assert await harness.get_ratings("A") == {"x": 1 if ranker == "pure" else 2.0}


async def test_unknown_event_type_is_rejected(harness):
    await harness.send(make_purchase("A", "x"), make_purchase("A", "y") | {"type": "refnud"})
    assert list(await harness.get_ratings("A")) == ["x"]
    (rejection,) = harness.rejections
    assert "'refnud'" in rejection.reason


@pytest.mark.parametrize("timestamp", ["2099-01-01T00:00:00Z", "1970-01-01T00:00:00Z", 0])
async def test_misdated_event_leaves_other_users_unchanged(harness, timestamp):
    await harness.send(make_purchase("A", "x"))
    state_before = await harness.inspect_user("A")
    await harness.send(make_purchase("B", "x", at=timestamp))
    assert await harness.inspect_user("A") == state_before
    assert len(harness.rejections) == 1
