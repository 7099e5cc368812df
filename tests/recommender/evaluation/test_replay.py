"""The replay protocol, which scores the list that a user had just before each test basket."""

from collections import defaultdict

import numpy as np
import pytest

from recommender import Settings
from recommender.evaluation.replay import ReplayEvaluator, compute_lists_at_times
from recommender.events import SECOND
from tests.support.generated_shops import build_history, generate_clustered_purchases
from tests.support.pipeline_harness import T0
from tests.support.reference import Reference

ROWS = generate_clustered_purchases(baskets=1500, users=300)


def find_test_baskets(repeats):
    """Return the relevant item ids of returning users' baskets in the last fifth, by (user_id, time)."""
    times = sorted(time for _, _, time in set(ROWS))
    test_start = times[int(len(times) * 0.8)]
    baskets_by_user = defaultdict(lambda: defaultdict(set))
    for user_id, item_id, time in ROWS:
        baskets_by_user[user_id][time].add(item_id)

    test_baskets = {}
    for user_id, baskets in baskets_by_user.items():
        owned_items = set()
        for time, item_ids in sorted(baskets.items()):
            relevant_items = item_ids if repeats else item_ids - owned_items
            if time >= test_start and owned_items and relevant_items:
                test_baskets[user_id, time] = relevant_items
            owned_items |= item_ids
    return test_baskets


@pytest.mark.parametrize("repeats", [False, True])
def test_replay_baskets_and_lists_match_reference(repeats):
    """Every purchase is in the input twice."""
    settings = Settings(ranker="paper", repeats=repeats)
    history = build_history(ROWS * 2)
    evaluator = ReplayEvaluator(history, settings)
    item_ids = np.array(history.item_ids)
    baskets = [
        (history.user_ids[user], time // SECOND)
        for user, time in zip(evaluator.users, evaluator.times, strict=True)
    ]
    relevant_items = [set(item_ids[items]) for items in evaluator.relevant_items]
    assert dict(zip(baskets, relevant_items, strict=True)) == find_test_baskets(repeats)

    basket_lists = list(zip(baskets, evaluator.compute_lists(settings), strict=True))
    for (user_id, time), items in basket_lists[::25]:
        reference = Reference(settings, [row for row in ROWS if row[2] < time], {}, time - 0.001)
        assert item_ids[items].tolist() == reference.build_list(user_id)


@pytest.mark.parametrize("ranker", ["blend", "paper", "trending"])
def test_replay_list_ignores_future_events(ranker):
    """Events at exactly the basket's time count as future events."""
    user_id, _, basket_time = ROWS[len(ROWS) * 9 // 10]

    def compute_list(rows):
        history = build_history(rows)
        users = np.array([history.user_ids.index(user_id)])
        times = np.array([basket_time * SECOND])
        (items,) = compute_lists_at_times(history, Settings(ranker=ranker), users, times)
        return [history.item_ids[item] for item in items]

    past_rows = [row for row in ROWS if row[2] < basket_time]
    other_future_rows = [
        (f"u{index % 50}", f"t{index % 3}-{index % 29}", basket_time + index // 40 * 3600)
        for index in range(800)
    ]
    changed_rows = [(user_id, "brand-new", basket_time), *other_future_rows, *past_rows]
    assert compute_list(ROWS) == compute_list(changed_rows)


def test_high_event_rate_delays_delivered_lists():
    """At 100,000 times the event rate, delivered lists are less accurate, and there are fewer messages."""
    rows = generate_clustered_purchases(taste=0.2)

    def evaluate_at_speed(speed):
        history = build_history(
            [(user_id, item_id, T0 + (time - T0) / speed) for user_id, item_id, time in rows]
        )
        return ReplayEvaluator(history, Settings()).evaluate(Settings(ranker="trending"))

    slow = evaluate_at_speed(1)
    fast = evaluate_at_speed(100_000)
    assert slow.as_delivered.ndcg.value > 0.98 * slow.on_demand.ndcg.value
    assert fast.as_delivered.ndcg.value < 0.8 * fast.on_demand.ndcg.value
    assert fast.messages < slow.messages / 10
