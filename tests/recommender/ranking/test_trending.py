"""The order of trending items, which the `trending` ranker, padding and the dashboard share."""

import random

import numpy as np
import pytest

from recommender import Settings
from recommender.events import SECOND
from recommender.index.index import Index
from tests.support.engines import add_rows, create_engine, make_events
from tests.support.order_rules import Interaction, resolve_interactions
from tests.support.pipeline_harness import DAY, T0
from tests.support.reference import Reference

ROWS = [(f"u{user}", f"i{item}", T0) for item in range(10) for user in range(11 - item)]


@pytest.mark.parametrize("ranker_name", ["trending", "paper"])
@pytest.mark.parametrize("stream_time", [T0, T0 + 100])
def test_repeated_orders_count_once(ranker_name, stream_time):
    """The orders are in the future at the first `stream_time`, and in the past at the second."""
    engine = create_engine(ROWS, ranker=ranker_name)
    add_rows(engine, [("bot", "obscure", T0 + second) for second in range(1, 13)])
    (recommendation,) = engine.recommend(["unknown"], at=stream_time)
    assert recommendation.item_ids == [f"i{item}" for item in range(10)]


@pytest.mark.parametrize("ranker_name", ["trending", "paper"])
def test_one_account_cannot_set_list_after_gap(ranker_name):
    engine = create_engine(ROWS, ranker=ranker_name)
    add_rows(engine, [("tester", f"obscure{item}", T0 + 60 * DAY) for item in range(10)])
    (recommendation,) = engine.recommend(["unknown"])
    assert recommendation.item_ids == [f"i{item}" for item in range(10)]


def test_trends_keep_order_when_sales_underflow():
    engine = create_engine(ROWS, ranker="trending")
    add_rows(engine, [(user_id, "i0", T0 + 6000 * DAY) for user_id in ("A", "B")])
    engine.recommend([], at=T0 + 6000 * DAY)
    decayed_sales, trends = engine._index.compute_decayed_sales()
    assert not decayed_sales[1:].any()
    assert (np.diff(trends) < 0).all()


def test_decayed_sales_match_reference():
    """Sparse purchases and refunds arrive in random order, while the stream time moves both ways."""
    rng = random.Random(0)
    settings = Settings(ranker="trending")
    for _ in range(30):
        index = Index(settings)
        purchases = []
        interactions = []
        for _ in range(25):
            is_refund = bool(purchases) and rng.random() < 0.35
            row = (f"u{rng.randrange(4)}", f"i{rng.randrange(3)}", T0 + rng.randrange(40) * DAY // 2)
            row = rng.choice(purchases) if is_refund else row
            if not is_refund:
                purchases.append(row)
            interactions.append(Interaction(*row[:2], row[2] * SECOND, "refund" if is_refund else "purchase"))
            as_of = T0 + rng.randrange(60) * DAY // 2
            index.apply_events(make_events([row], is_refund), as_of * SECOND)
            reference = Reference(settings, resolve_interactions(interactions).sales, {}, as_of)
            expected = [reference.decayed_sales[item_id] for item_id in index.items.ids[: len(index.items)]]
            assert index.compute_decayed_sales()[0].tolist() == pytest.approx(expected)
