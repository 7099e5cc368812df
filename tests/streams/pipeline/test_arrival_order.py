"""Undated events apply in the order of their partition, and events dated ahead do not outrank later ones."""

from dataclasses import replace

import pytest

from streams.messages.timestamps import get_wall_time_ms
from tests.support.pipeline_harness import make_batch, make_purchase, make_undated_purchase

PURCHASE = make_undated_purchase("ann", "mug")
REFUND = PURCHASE | {"type": "refund"}
ERASURE = {"type": "erase", "user_id": "ann"}


class Partition:
    """Sends events as the records of one Kafka partition, all with the same record time by default."""

    def __init__(self, harness, kind="purchases"):
        self._harness = harness
        self._kind = kind
        self.record_time = get_wall_time_ms() // 1000 * 1000
        self.offset = 0
        self._stored_offset = 0

    async def send(self, *events):
        end_offset = self.offset + len(events)
        batch = replace(
            make_batch(self._kind, events),
            offsets=range(self.offset, end_offset),
            timestamps=[self.record_time] * len(events),
            expected_offset=self._stored_offset,
            next_offset=end_offset,
        )
        await self._harness.pipeline.ingest_batches({f"{self._kind}:0": batch})
        self.offset = end_offset
        self._stored_offset = end_offset
        await self._harness.wait_until_idle()


async def get_owned_ids(harness):
    user_state = await harness.inspect_user("ann")
    return user_state and list(user_state["ratings"])


@pytest.mark.parametrize(
    ("events", "expected_ids"),
    [
        ([PURCHASE, REFUND, PURCHASE], ["mug"]),
        ([PURCHASE, REFUND, PURCHASE, REFUND], []),
        ([REFUND, PURCHASE], ["mug"]),
        ([PURCHASE | {"quantity": 2}, REFUND | {"quantity": 1}, REFUND | {"quantity": 1}], []),
        ([PURCHASE, REFUND, PURCHASE, ERASURE], None),
        ([PURCHASE, ERASURE, make_undated_purchase("ann", "tea")], ["tea"]),
    ],
)
@pytest.mark.parametrize("restarts", [False, True])
async def test_undated_events_apply_in_order(harness, events, expected_ids, restarts):
    await harness.start()
    partition = Partition(harness)
    for batch in [[event] for event in events] if restarts else [events]:
        await partition.send(*batch)
        if restarts:
            await harness.start()
    assert await get_owned_ids(harness) == expected_ids

    stored_interactions = await harness.store.redis.hget(harness.store.keys.facts, "ann")
    partition.offset = 0
    await partition.send(*events)
    assert await harness.store.redis.hget(harness.store.keys.facts, "ann") == stored_interactions


async def test_producer_clock_skew_keeps_order(harness):
    await harness.start()
    partition = Partition(harness)
    await partition.send(PURCHASE)
    partition.record_time -= 5000
    await partition.send(REFUND)
    assert await get_owned_ids(harness) == []


@pytest.mark.parametrize(("event", "expected_ids"), [(REFUND, []), (ERASURE, None)])
async def test_undated_event_follows_dated_purchase_despite_clock_skew(harness, event, expected_ids):
    """The first producer's clock sets both the purchase's timestamp and the record's time."""
    await harness.start()
    partition = Partition(harness)
    await partition.send(make_purchase("ann", "mug", at=partition.record_time))
    partition.record_time -= 20_000
    await partition.send(event)
    assert await get_owned_ids(harness) == expected_ids


@pytest.mark.parametrize(
    ("events", "expected_ids"), [([REFUND], []), ([REFUND, PURCHASE], ["mug"]), ([REFUND, ERASURE], None)]
)
async def test_undated_events_follow_purchase_dated_ahead(harness, events, expected_ids):
    await harness.start()
    partition = Partition(harness)
    await partition.send(make_purchase("ann", "mug", at=partition.record_time + 20_000))
    await partition.send(*events)
    assert await get_owned_ids(harness) == expected_ids


async def test_undated_stock_update_follows_dated_one_despite_clock_skew(harness):
    await harness.start()
    partition = Partition(harness, "items")
    await partition.send({"item_id": "mug", "available": True, "timestamp": partition.record_time})
    partition.record_time -= 20_000
    await partition.send({"item_id": "mug", "available": False})
    assert not harness.pipeline.replica.index.catalogue.is_offered("mug")


async def test_undated_erasure_removes_purchase_dated_ahead(harness):
    await harness.start()
    await harness.send(make_purchase("Ann@Example.com", "mug", at=get_wall_time_ms() + 20_000))
    await harness.trim_log()
    await harness.start()
    assert await harness.inspect_user("ann@example.com")
    await harness.send({"type": "erase", "user_id": "ANN@example.com"})
    assert await harness.inspect_user("ann@example.com") is None


@pytest.mark.parametrize(
    "first_fields", [{}, {"timestamp": get_wall_time_ms() + 9 * 3_600_000}], ids=["undated", "ahead"]
)
async def test_last_stock_update_wins(harness, first_fields):
    item_ids = [f"item{index}" for index in range(100)]
    await harness.start()
    await harness.send(make_purchase("ann", "mug"), make_purchase("bob", "mug", *item_ids))
    partition = Partition(harness, "items")
    await partition.send(*({"item_id": item_id, "available": True} | first_fields for item_id in item_ids))
    await harness.trim_log()
    await harness.start()
    assert len(harness.get_list("ann")) == 10
    await partition.send(*({"item_id": item_id, "available": False} for item_id in item_ids))
    assert harness.get_list("ann") == []


async def test_attributes_merge_by_key(harness):
    await harness.start()
    for attributes in ({"url": "/mug", "price": 9, "sale": True}, {"price": 8}, {"sale": None}):
        await harness.send({"item_id": "mug", "attributes": attributes}, kind="items")
    await harness.send(
        {"item_id": "mug", "attributes": {"sale": True}, "timestamp": "2020-01-01"}, kind="items"
    )
    await harness.trim_log()
    await harness.start()
    assert harness.pipeline.replica.index.catalogue.get_attributes("mug") == {"price": 8, "url": "/mug"}
