"""The blend ranker in the pipeline: when it trains, how weights are shared, and what it publishes."""

import asyncio

from recommender import Recommender
from tests.support.commands import collect_lists, write_csv
from tests.support.engines import create_engine
from tests.support.generated_shops import generate_clustered_purchases
from tests.support.pipeline_harness import (
    T0,
    PipelineHarness,
    make_erasure,
    make_launch,
    make_purchase,
    make_refund,
    poll_until,
)

ROWS = generate_clustered_purchases()


def make_purchases(rows):
    return [make_purchase(user_id, item_id, at=time) for user_id, item_id, time in rows]


async def test_weights_are_shared_and_survive_restart(harness):
    """Weights and lists equal those of the Python API, and a restart publishes nothing again."""
    rows = generate_clustered_purchases(baskets=600, users=100)
    other_harness = PipelineHarness(harness.url, harness.prefix)
    await harness.start(ranker="blend", shards=list(range(128)))
    await other_harness.start(ranker="blend", shards=list(range(128, 256)))
    await harness.send(*make_purchases(rows))
    await other_harness.wait_until_idle()
    await other_harness.stop()

    engine = create_engine(rows)
    expected_weights = engine._ranker.dump_weights()
    assert expected_weights != Recommender()._ranker.dump_weights()
    assert await other_harness.dump_weights() == expected_weights
    harness.published += other_harness.published
    for recommendation in engine.recommend(sorted({user_id for user_id, _, _ in rows})):
        assert harness.get_list(recommendation.user_id) == recommendation.item_ids

    published_count = len(harness.published)
    await harness.start(ranker="blend")
    await harness.wait_until_idle()
    assert await harness.dump_weights() == expected_weights
    assert len(harness.published) == published_count


async def test_switch_to_blend_trains_on_history(harness):
    rows = generate_clustered_purchases(baskets=300, users=50)
    await harness.start(ranker="paper")
    await harness.send(*make_purchases(rows))
    await harness.start(ranker="blend")
    await harness.wait_until_idle()
    assert await harness.pipeline.log.get_weights() == create_engine(rows)._ranker.dump_weights()


async def test_blend_lists_reflect_refunds_erasures_and_stock(harness):
    await harness.start(ranker="blend")
    await harness.send(
        make_purchase("A", "x"),
        make_purchase("B", "x", "refunded", "sold-out"),
        make_purchase("C", "x", "secret"),
    )
    assert set(harness.get_list("A")) == {"refunded", "sold-out", "secret"}
    assert {item["because"] for item in harness.get_latest_message("A")["items"]} == {"x"}

    await harness.ingest({"item_id": "sold-out", "available": False}, make_launch("fresh", T0), kind="items")
    await harness.send(make_refund("B", "refunded", T0), make_erasure("C", T0))
    assert harness.get_latest_message("A")["items"] == [{"item_id": "fresh", "score": 0, "reason": "new"}]


def test_run_matches_recommend_beyond_import_limit(tmp_path):
    """ROWS have more baskets than MAX_BASKETS_ON_IMPORT, so both commands must train on the same subset."""
    path = write_csv(tmp_path / "p.csv", "user_id,item_id,timestamp", ROWS)

    def collect_items(command):
        return {user_id: message["items"] for user_id, message in collect_lists(command, path).items()}

    assert collect_items("run") == collect_items("recommend")


async def test_busy_worker_still_trains(harness):
    """The worker never becomes idle, yet it publishes lists and shares at least two versions of weights."""
    harness.timing.compute_idle_timeout = lambda _: 3600
    harness.timing.initial_basket_count = 0
    await harness.start(ranker="blend")
    await harness.ingest(*make_purchases(ROWS[:2000]))
    weight_versions = set()
    async with asyncio.timeout(20):
        while len(weight_versions - {b""}) < 2:
            await harness.pipeline.log.append_tick()
            weight_versions.add(await harness.pipeline.log.get_weights())
            await asyncio.sleep(0.05)
    assert harness.published


async def test_initial_training_yields_to_lists_after_timeout(harness):
    """On a busy worker, lists are published although baskets are still queued for the initial training."""
    harness.timing.compute_idle_timeout = lambda _: 3600
    harness.timing.initial_training_timeout = 0
    await harness.start(ranker="blend")
    await harness.ingest(*make_purchases(ROWS))
    await poll_until(lambda: harness.published)
    assert harness.pipeline.replica.guarded_ranker.has_training_examples
