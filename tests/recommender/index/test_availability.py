"""Outages, as derived from sequences of `available` changes."""

import pytest

from recommender import Settings
from recommender.events import DAY, MIN_TIME, Events, ItemChange
from recommender.index.index import Index
from store.core.store import open_store
from store.tables.interactions import read_items
from tests.support.pipeline_harness import T0

START_TIME = T0 * 1000


def apply_updates(index, updates):
    """Apply each (day, is_available) of `updates` to item x, as a batch of its own."""
    for day, is_available in updates:
        change = ItemChange("x", START_TIME + round(day * DAY), {"available": is_available})
        index.apply_events(Events(item_changes=[change]))


def get_restock_day(index):
    (restock_time,) = index.availability.get_restock_times(index.items.get_indexes(["x"]), DAY)
    return None if restock_time == MIN_TIME else (restock_time - START_TIME) / DAY


@pytest.mark.parametrize(
    ("updates", "expected_day"),
    [
        ([(0, True), (5, True)], None),
        ([(0, False), (5, False)], None),
        ([(0, False), (1, True)], 1),
        ([(0, True), (5, False), (5.5, True)], None),
        ([(0, False), (1, False), (2, False), (2.5, True), (3, True)], 2.5),
        ([(0, False), (2, False), (2, True)], 2),
        ([(0, False), (2, True), (5, False), (5.5, True)], None),
        ([(5, True), (0, False), (6, True)], None),
    ],
)
def test_restock_needs_outage_and_survives_replay(updates, expected_day):
    index = Index(Settings(ranker="paper"))
    apply_updates(index, updates)
    assert get_restock_day(index) == expected_day
    expected_fields = dict(index.catalogue["x"])
    apply_updates(index, updates)
    assert index.catalogue["x"] == expected_fields


async def test_checkpoint_followed_by_older_changes_keeps_outage(harness):
    updates = [(0, False), (0.25, True), (1, False), (2, False), (2.5, False)]
    await harness.start()
    for day, is_available in updates:
        event = {"item_id": "x", "available": is_available, "timestamp": T0 + day * DAY / 1000}
        await harness.send(event, kind="items")

    index = Index(Settings(ranker="paper"))
    async with open_store(harness.url, harness.prefix) as store:
        async for events in read_items(store):
            index.apply_events(events)
    apply_updates(index, [*updates[:-1], (2.75, True)])
    assert get_restock_day(index) == 2.75
