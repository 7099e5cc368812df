"""Repeated orders of one account count as one sale."""

import random

import numpy as np
import pytest

from recommender import Settings
from recommender.api.factory import create_ranker
from recommender.blend.reorders import REORDER_WINDOW
from recommender.events import SECOND
from recommender.index.index import Index
from recommender.index.interactions import HASH_BITS
from tests.support.engines import add_rows, create_engine, make_events
from tests.support.generated_shops import generate_clustered_purchases
from tests.support.pipeline_harness import DAY, T0

ROWS = generate_clustered_purchases()
LAST_TIME = ROWS[-1][2]


def get_sorted_sales(index, item_timelines):
    """Return the (user, item, time) of every sale in `item_timelines`."""
    return sorted(
        (user, item, sort_key >> HASH_BITS)
        for item in range(len(index.items))
        for sort_key, user in item_timelines.get_list(item).tolist()
    )


@pytest.mark.parametrize("order_count", [12, 5000])
def test_one_account_cannot_set_lists(order_count):
    engine = create_engine(ROWS)
    add_rows(engine, [("bot", "obscure", LAST_TIME + second) for second in range(order_count)])
    for recommendation in engine.recommend(["unknown", *(f"u{user}" for user in range(100))]):
        assert "obscure" not in recommendation.item_ids[:3]


def test_timelines_match_user_sales():
    """Purchases and refunds arrive in random order, several batches between two updates."""
    rng = random.Random(0)
    index = Index(Settings())
    ranker = create_ranker(index)
    for _ in range(60):
        for _ in range(4):
            rows = [
                (f"u{rng.randrange(4)}", f"i{rng.randrange(4)}", T0 + rng.randrange(60) * 10 * DAY)
                for _ in range(3)
            ]
            is_refund = np.array([rng.random() < 0.4 for _ in rows])
            index.apply_events(make_events(rows, is_refund), T0 * SECOND)
        ranker.apply_index_changes()

        timelines = ranker._context.timelines
        expected_sales = []
        expected_reorders = []
        for user in range(len(index.users)):
            purchase_times = {}
            for sort_key, item in timelines.by_user.get_list(user).tolist():
                time = sort_key >> HASH_BITS
                is_reorder = time - purchase_times.get(item, 0) <= REORDER_WINDOW
                (expected_reorders if is_reorder else expected_sales).append((user, item, time))
                purchase_times[item] = time
        assert get_sorted_sales(index, timelines.by_item) == sorted(expected_sales)
        assert get_sorted_sales(index, timelines.reorders) == sorted(expected_reorders)
    assert expected_reorders
