"""The paper's protocol, which scores one list per user at a single train-test split."""

from recommender import Settings
from recommender.evaluation.split import SplitEvaluator
from recommender.events import SECOND
from tests.support.generated_shops import build_history, generate_clustered_purchases
from tests.support.reference import Reference


def test_split_scores_returning_users_without_padding():
    """A returning user has a purchase before the split, and buys an item that they do not own after it."""
    rows = generate_clustered_purchases(baskets=1500, users=300)
    settings = Settings(ranker="paper", neighbours=1)
    history = build_history(rows)
    test_start = history.test_start / SECOND
    reference = Reference(settings, [row for row in rows if row[2] < test_start], {}, test_start - 0.001)
    test_purchases = {(user_id, item_id) for user_id, item_id, time in rows if time >= test_start}
    returning_user_ids = {
        user_id
        for user_id, item_id in test_purchases
        if reference.get_ratings(user_id) and item_id not in reference.get_ratings(user_id)
    }
    evaluator = SplitEvaluator(history, settings)
    assert {history.user_ids[user] for user in evaluator.users} == returning_user_ids

    entries = [
        (user_id, item_id) for user_id in returning_user_ids for item_id in reference.score_items(user_id)
    ]
    accuracy = evaluator.evaluate(settings)
    assert accuracy.hits.value == len(test_purchases.intersection(entries))
    assert accuracy.items_listed == len(entries)
    assert len(entries) < 10 * len(returning_user_ids)
