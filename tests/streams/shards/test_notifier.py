"""Which list changes produce a notification, and the limits on their rate."""

import time

import pytest

from store.admin.status import read_status
from streams.messages.timestamps import parse_time
from tests.support.pipeline_harness import (
    ALL_SHARDS,
    DAY,
    FILLER_ITEMS,
    PipelineHarness,
    make_erasure,
    make_launch,
    make_purchase,
    poll_until,
)

NO_MINIMUM_GAP = {"notify_gap": 1e-9}


@pytest.fixture(autouse=True)
def _shorten_send_delay(harness):
    harness.timing.notification_delay = 0.05


def make_live_purchase(user_id, *item_ids):
    return make_purchase(user_id, *item_ids, at=time.time())


def get_notified_items(harness, user_id="A"):
    """Return the (item_id, reason) of each notification sent to `user_id`."""
    return [
        (message["item_id"], message["reason"])
        for message in harness.notifications
        if message["user_id"] == user_id
    ]


async def start_with_neighbours(harness, **options):
    """Start a live pipeline in which A and its neighbours B and C have bought x, with no notification."""
    await harness.start(advance_with_wall_clock=True, **options)
    purchases = [make_live_purchase(user_id, "x") for user_id in ("A", "B", "C")]
    await harness.send(*purchases, make_live_purchase("other", *FILLER_ITEMS))
    assert harness.notifications == []


async def send_neighbour_purchases(harness, item_id):
    await harness.send(make_live_purchase("B", item_id), make_live_purchase("C", item_id))


async def send_availability(harness, item_ids, is_available, days_ago=0):
    change = {"available": is_available, "timestamp": time.time() - days_ago * DAY}
    await harness.send(*(change | {"item_id": item_id} for item_id in item_ids), kind="items")


async def test_strong_match_is_notified_once(harness, ranker):
    """The message has the item's details and an expiry, and the rate limit survives a restart."""
    await start_with_neighbours(harness, ranker=ranker)
    await harness.send({"item_id": "y", "title": "Mug", "attributes": {"url": "/mug"}}, kind="items")
    await send_neighbour_purchases(harness, "y")
    (message,) = harness.notifications
    assert message["user_id"] == "A"
    assert message["title"] == "Mug"
    assert message["attributes"] == {"url": "/mug"}
    assert parse_time(message["expires_at"]) / 1000 == pytest.approx(time.time() + DAY, abs=60)

    await send_neighbour_purchases(harness, "z")
    await harness.start(advance_with_wall_clock=True, ranker=ranker)
    await harness.wait_until_idle()
    await send_neighbour_purchases(harness, "w")
    assert "w" in harness.get_list("A")
    assert get_notified_items(harness) == [("y", "strong_match")]


async def test_back_in_stock_notifies_once_per_item(harness):
    await start_with_neighbours(harness, notification_settings=NO_MINIMUM_GAP)
    await send_availability(harness, ["y"], False, days_ago=4)
    await send_neighbour_purchases(harness, "y")
    assert get_notified_items(harness) == []

    for days_ago, is_available in [(0.9, True), (0.8, False)]:
        await send_availability(harness, ["y"], is_available, days_ago=days_ago)
    await harness.start(
        advance_with_wall_clock=True, notification_settings=NO_MINIMUM_GAP | {"notify_outage": 0.5}
    )
    await harness.wait_until_idle()
    await send_availability(harness, ["y"], True)
    await send_neighbour_purchases(harness, "z")
    assert get_notified_items(harness) == [("y", "back_in_stock"), ("z", "strong_match")]


@pytest.mark.parametrize(("outage_days", "expected"), [(0.9, []), (2, [("y", "back_in_stock")])])
async def test_outage_spans_repeated_updates_and_restart(harness, outage_days, expected):
    await start_with_neighbours(harness)
    await send_availability(harness, ["y"], False, days_ago=outage_days)
    await send_neighbour_purchases(harness, "y")
    await send_availability(harness, ["y"], False, days_ago=0.1)
    await harness.trim_log()
    await harness.start(advance_with_wall_clock=True)
    await harness.wait_until_idle()
    await send_availability(harness, ["y"], True)
    assert harness.get_list("A")[0] == "y"
    assert get_notified_items(harness) == expected


@pytest.mark.parametrize("field", ["available", "recommendable"])
async def test_feed_reload_sends_nothing(harness, ranker, field):
    """Neither the items that refill a list nor those that return to it are notified, but a later match is."""
    item_ids = [f"y{item}" for item in range(6)]
    options = {"advance_with_wall_clock": True, "ranker": ranker, "top": 2}
    await harness.start(notification_settings={"notify": False}, **options)
    await harness.send(*(make_launch(item_id, time.time() - DAY) for item_id in item_ids[::2]), kind="items")
    await harness.send(
        make_live_purchase("A", "x"),
        *(make_live_purchase(user_id, "x", *item_ids) for user_id in ("B", "C")),
        make_live_purchase("other", *FILLER_ITEMS),
    )
    await harness.start(notification_settings={"notify_strength": 1e-6}, **options)
    await harness.wait_until_idle()
    initial_list = harness.get_list("A")

    for value in (False, True):
        for chunk in (initial_list, [*item_ids, *FILLER_ITEMS]):
            await harness.send(*({"item_id": item_id, field: value} for item_id in chunk), kind="items")
    assert harness.get_list("A") == initial_list
    assert harness.notifications == []

    await harness.send(make_live_purchase("D", "x"))
    assert len(get_notified_items(harness, "D")) == 1


async def test_launch_is_notified_when_first_available(harness):
    await start_with_neighbours(harness)
    await harness.send(make_launch("y", time.time() - 60) | {"available": False}, kind="items")
    await send_neighbour_purchases(harness, "y")
    await send_availability(harness, ["y"], True)
    assert get_notified_items(harness) == [("y", "launch")]


async def test_default_item_cap_limits_restock(harness):
    user_ids = [f"u{user}" for user in range(150)]
    await harness.start(advance_with_wall_clock=True)
    await send_availability(harness, ["y"], False, days_ago=2)
    await harness.send(
        *(make_live_purchase(user_id, "x", *(user_id + suffix for suffix in "ab")) for user_id in user_ids),
        *(make_live_purchase(f"neighbour{user}", "x", "y") for user in range(30)),
    )
    harness.notifications.clear()
    await harness.store.redis.delete(harness.store.keys.notified, harness.store.keys.notification_counts)
    await send_availability(harness, ["y"], True)
    assert [message["reason"] for message in harness.notifications] == ["back_in_stock"] * 100
    assert harness.pipeline._metrics.withheld_counts == {"item_cap": 50}
    assert (await read_status(harness.store)).withheld_notifications == {"item_cap": 50, "total_cap": 0}


async def test_total_cap_survives_restart(harness):
    options = {"notification_settings": NO_MINIMUM_GAP | {"notify_total_cap": 1}}
    await start_with_neighbours(harness, **options)
    await send_neighbour_purchases(harness, "y")
    await harness.start(advance_with_wall_clock=True, **options)
    await harness.wait_until_idle()
    await send_neighbour_purchases(harness, "z")
    assert get_notified_items(harness) == [("y", "strong_match")]
    assert (await read_status(harness.store)).withheld_notifications == {"item_cap": 0, "total_cap": 1}
    assert await harness.store.redis.hlen(harness.store.keys.candidates) == 1


async def test_launch_notifies_only_buyers_of_category(harness):
    category_buyers = [f"cook{user}" for user in range(40)]
    other_buyers = [f"other{user}" for user in range(40)]
    await harness.start(
        advance_with_wall_clock=True, ranker="blend", notification_settings={"notify_strength": 100}
    )
    await harness.send({"item_id": "pan", "categories": ["kitchen"]}, kind="items")
    await harness.send(
        *(make_live_purchase(user_id, "pan") for user_id in category_buyers),
        *(make_live_purchase(user_id, "hat") for user_id in other_buyers),
        make_live_purchase("z", *FILLER_ITEMS),
    )
    launch = {"item_id": "wok", "categories": ["kitchen"], "launched_at": time.time() - 60}
    await harness.send(launch, kind="items")

    assert any("wok" in harness.get_list(user_id) for user_id in other_buyers)
    expected = {(user_id, "launch") for user_id in category_buyers if "wok" in harness.get_list(user_id)}
    assert expected
    assert {(message["user_id"], message["reason"]) for message in harness.notifications} == expected


async def test_trending_and_owned_items_never_notify(harness, ranker):
    notification_settings = NO_MINIMUM_GAP | {"notify_strength": 1e-6}
    await start_with_neighbours(
        harness, ranker=ranker, repeats=True, notification_settings=notification_settings
    )
    await harness.send(*(make_live_purchase(f"stranger{user}", "bestseller") for user in range(50)))
    await harness.send(*(make_live_purchase(user_id, "own") for user_id in ("A", "B", "C")))
    assert {"bestseller", "own"} <= set(harness.get_list("A"))
    assert get_notified_items(harness) == []


@pytest.mark.parametrize("cause", ["bought", "withdrawn", "erased", "backfill"])
async def test_event_during_send_delay_cancels_notification(harness, cause):
    await start_with_neighbours(harness)
    harness.timing.notification_delay = 50
    await harness.ingest(make_live_purchase("B", "y"), make_live_purchase("C", "y"))
    await poll_until(lambda: "y" in harness.get_list("A"), timeout=10)

    events_by_cause = {
        "bought": ("purchases", make_live_purchase("A", "y")),
        "withdrawn": ("items", {"item_id": "y", "available": False}),
        "erased": ("purchases", make_erasure("A", time.time())),
        "backfill": ("purchases", make_purchase("someone", *FILLER_ITEMS)),
    }
    kind, event = events_by_cause[cause]
    await harness.ingest(event, kind=kind)
    await harness.pipeline.wait_until_applied(await harness.pipeline.log.get_head_position())
    harness.timing.notification_delay = 0
    await harness.wait_until_idle()
    assert get_notified_items(harness) == []


@pytest.mark.parametrize("has_live_purchases", [False, True])
async def test_historical_purchases_never_notify(harness, has_live_purchases):
    if has_live_purchases:
        await start_with_neighbours(harness)
    else:
        await harness.start(advance_with_wall_clock=True)
    past_time = time.time() - 7200
    await harness.send(
        *(make_purchase(user_id, "x", at=past_time) for user_id in ("A", "B", "C")),
        make_purchase("other", *FILLER_ITEMS, at=past_time),
    )
    await harness.send(make_purchase("B", "y", at=past_time + 1), make_purchase("C", "y", at=past_time + 1))
    await harness.send(make_live_purchase("someone", "else"))
    assert harness.get_list("A")[0] == "y"
    assert harness.notifications == []

    await send_neighbour_purchases(harness, "z")
    assert get_notified_items(harness) == [("z", "strong_match")]


async def test_only_import_suppresses_notifications(harness):
    """An import that reaches the present notifies nobody. A single late purchase is not an import."""
    await harness.start(advance_with_wall_clock=True)
    await harness.ingest(make_live_purchase("A", "x"), make_live_purchase("B", "x", "y"), is_lagging=True)
    await harness.ingest(make_purchase("other", *FILLER_ITEMS, at=time.time() - DAY), is_lagging=True)
    await harness.send(make_live_purchase("C", "x"))
    assert harness.get_list("A")[0] == "y"
    assert harness.notifications == []

    await harness.send(make_live_purchase("A", "y"), make_live_purchase("C", "y"))
    await harness.ingest(make_live_purchase("D", "x"))
    await harness.send(make_purchase("other", "late", at=time.time() - DAY))
    assert get_notified_items(harness, "D") == [("y", "strong_match")]


async def test_redelivery_keeps_notification_id(harness, monkeypatch):
    """The next owner resends the identical message, and an erasure then deletes the user's history."""

    async def deliver_and_fail(notifications):
        await PipelineHarness.send_notifications(harness, notifications)
        raise ConnectionError

    await start_with_neighbours(harness)
    monkeypatch.setattr(harness, "send_notifications", deliver_and_fail)
    with pytest.raises(ConnectionError):
        await send_neighbour_purchases(harness, "y")

    successor = PipelineHarness(harness.url, harness.prefix)
    await successor.start(advance_with_wall_clock=True, shards=ALL_SHARDS)
    await successor.wait_until_idle()
    await send_neighbour_purchases(successor, "z")
    assert len(harness.notifications) == 1
    assert successor.notifications == harness.notifications

    await successor.send(make_erasure("A", time.time()))
    keys = successor.store.keys
    assert not await successor.store.redis.exists(keys.notified, keys.outbox)
    await successor.stop()


async def test_notifications_can_be_disabled(harness):
    await start_with_neighbours(harness, notification_settings={"notify": False})
    await send_neighbour_purchases(harness, "y")
    assert harness.get_list("A")[0] == "y"
    assert harness.notifications == []
