"""The blend ranker's accuracy, training, reasons and determinism."""

import random
from collections import defaultdict
from itertools import batched

import numpy as np
import pytest

from recommender import Recommender, Settings
from recommender.api.factory import create_ranker
from recommender.events import SECOND, Events, EventType, ItemChange
from recommender.index.index import Index
from tests.support.engines import create_engine, make_events
from tests.support.generated_shops import compute_replay_ndcg, generate_clustered_purchases
from tests.support.pipeline_harness import DAY, T0

ROWS = generate_clustered_purchases()
ITEM_IDS = sorted({item_id for _, item_id, _ in ROWS})


def select_rows_before(rows, cutoff_time):
    return [(user_id, item_id, time) for user_id, item_id, time in rows if time < cutoff_time]


def count_hits(engine, weights, rows, cutoff_time):
    """Load `weights` into `engine`, and count the listed items that `rows` buy from `cutoff_time` on."""
    later_purchases = {(user_id, item_id) for user_id, item_id, time in rows if time >= cutoff_time}
    engine._ranker.load_weights(weights)
    hit_count = 0
    for recommendation in engine.recommend(sorted({user_id for user_id, _ in later_purchases})):
        for item_id in recommendation.item_ids:
            hit_count += (recommendation.user_id, item_id) in later_purchases
    return hit_count


@pytest.fixture(scope="module")
def baseline_ndcg():
    """The replay NDCG of blend on ROWS."""
    return compute_replay_ndcg(ROWS)


def test_default_blend_outperforms_other_rankers(baseline_ndcg):
    """ROWS mix cluster preferences with short-lived trends."""
    assert Settings().ranker == "blend"
    other_ndcgs = [compute_replay_ndcg(ROWS, ranker=ranker) for ranker in ("paper", "pure", "trending")]
    assert baseline_ndcg > 1.2 * max(other_ndcgs)


@pytest.mark.parametrize("speed", [50, 0.1])
def test_accuracy_is_independent_of_time_scale(baseline_ndcg, speed):
    rows = [(user_id, item_id, T0 + (time - T0) / speed) for user_id, item_id, time in ROWS]
    assert compute_replay_ndcg(rows) == pytest.approx(baseline_ndcg, rel=0.03)


def test_accuracy_tolerates_date_only_timestamps(baseline_ndcg):
    rows = [(user_id, item_id, time - time % DAY) for user_id, item_id, time in ROWS]
    assert compute_replay_ndcg(rows) > 0.85 * baseline_ndcg


def test_single_purchase_users_train_trend_following():
    """With no personal signal, the list starts with the six items of the latest trend."""
    rows = [
        (f"once-{row_index}", item_id, time)
        for row_index, (_, item_id, time) in enumerate(generate_clustered_purchases(taste=0.5))
    ]
    engine = create_engine(select_rows_before(rows, T0 + 97 * DAY))
    (recommendation,) = engine.recommend(["unknown"])
    assert set(recommendation.item_ids[:6]) == {f"craze24-{index}" for index in range(6)}


@pytest.mark.parametrize("outlier", ["account", "burst"])
def test_training_is_robust_to_outliers(outlier):
    """20,000 purchases by one account, or of two items by new users, cost under 5% of the hits."""
    rng = random.Random(0)
    noise_start = T0 + 70 * DAY
    if outlier == "account":
        noise = [("bot", rng.choice(ITEM_IDS), noise_start + second) for second in range(20_000)]
    else:
        noise = [
            (f"bot{second // 2}", f"freebie{second % 2}", noise_start + second) for second in range(20_000)
        ]
    training_end = noise_start + DAY
    clean_weights = create_engine(select_rows_before(ROWS, training_end))._ranker.dump_weights()
    noisy_weights = create_engine(select_rows_before(ROWS + noise, training_end))._ranker.dump_weights()

    # Both sets of weights rank the same history, without the noise.
    cutoff_time = T0 + 90 * DAY
    engine = create_engine(select_rows_before(ROWS, cutoff_time))
    clean_hit_count = count_hits(engine, clean_weights, ROWS, cutoff_time)
    noisy_hit_count = count_hits(engine, noisy_weights, ROWS, cutoff_time)
    assert noisy_hit_count > 0.95 * clean_hit_count


@pytest.mark.parametrize("cluster_probability", [0.1, 1.0])
def test_trained_weights_outperform_prior(cluster_probability):
    """Hits are summed over five histories, because one has only about 80."""
    cutoff_time = T0 + 97 * DAY
    trained_hit_count = 0
    prior_hit_count = 0
    for seed in range(5):
        rows = generate_clustered_purchases(seed, taste=cluster_probability)
        engine = create_engine(select_rows_before(rows, cutoff_time), top=5)
        trained_hit_count += count_hits(engine, engine._ranker.dump_weights(), rows, cutoff_time)
        prior_hit_count += count_hits(engine, Recommender()._ranker.dump_weights(), rows, cutoff_time)
    assert trained_hit_count > prior_hit_count


def test_users_get_items_of_own_cluster(ranker):
    """The two clusters share only a bestseller, which every user owns."""
    rng = random.Random(1)
    user_ids = [f"u{user}" for user in range(600)]
    rows = [(user_id, "bestseller", T0 + rng.randrange(20 * DAY)) for user_id in user_ids]
    for user, user_id in enumerate(user_ids):
        for item in rng.sample(range(40), 6):
            rows.append((user_id, f"g{user % 2}-{item}", T0 + rng.randrange(20 * DAY)))
    for user, recommendation in enumerate(create_engine(rows, ranker=ranker).recommend(user_ids)):
        assert [item_id[:2] for item_id in recommendation.item_ids] == [f"g{user % 2}"] * 10


@pytest.mark.parametrize("repeats", [False, True])
def test_reasons_and_causes_match_history(repeats):
    items_by_user = defaultdict(set)
    buyers_by_item = defaultdict(set)
    for user_id, item_id, _ in ROWS:
        items_by_user[user_id].add(item_id)
        buyers_by_item[item_id].add(user_id)
    engine = create_engine(ROWS, repeats=repeats)
    engine.add_launches(["unsold"], [T0 + 99 * DAY])

    observed_reasons = set()
    for user_id, item_ids, scores, reasons, causes, _ in engine.recommend(sorted(items_by_user)):
        assert len(set(item_ids)) == 10
        assert scores == sorted(scores, reverse=True)
        observed_reasons.update(reasons)
        for item_id, reason, cause in zip(item_ids, reasons, causes, strict=True):
            assert (reason == "buy_again") == (item_id in items_by_user[user_id])
            assert (reason == "new") == (item_id == "unsold")
            assert (cause is None) == (reason in ("trending", "new"))
            if cause:
                assert cause in items_by_user[user_id]
                other_buyers_of_both = (buyers_by_item[cause] & buyers_by_item[item_id]) - {user_id}
                assert reason == "buy_again" or other_buyers_of_both

    expected_reasons = {"neighbours", "bought_together", "trending", "new"}
    if repeats:
        expected_reasons.add("buy_again")
    assert observed_reasons == expected_reasons


def test_unsold_launch_gets_limited_exposure():
    """It is listed mostly for buyers of its category, and never before its launch time."""
    stream_time = (T0 + 100 * DAY) * SECOND
    launch_time = (T0 + 107 * DAY) * SECOND
    changes = [ItemChange(item_id, 0, {"categories": [item_id[:2]]}) for item_id in ITEM_IDS]
    changes.append(ItemChange("soon", 0, {"launched_at": launch_time, "categories": ["t3"]}))
    index = Index(Settings())
    index.apply_events(Events(item_changes=changes))
    ranker = create_ranker(index)
    users = index.apply_events(make_events(ROWS), stream_time)
    is_category_buyer = np.array([user_id.endswith("3") for user_id in index.users.ids[users]])

    def compute_exposure_mask():
        return (ranker.rank(users).items == index.items.get_indexes(["soon"])).any(axis=1)

    assert not compute_exposure_mask().any()
    index.set_stream_time(launch_time)
    assert 0.15 < compute_exposure_mask()[is_category_buyer].mean() < 0.35
    assert 0 < compute_exposure_mask()[~is_category_buyer].mean() < 0.12


@pytest.mark.parametrize(
    "group_settings", [{}, {"launch_boundaries": [], "table": [[1, 2, 3]]}, {"launch_boundaries": [0.1, 1]}]
)
def test_new_item_period_ignores_launch_boundaries(group_settings):
    engine = create_engine(ROWS[-2000:], **group_settings)
    engine.add_launches(["last-week", "last-year"], [T0 + 93 * DAY, T0 - 300 * DAY])
    recommendations = engine.recommend([f"u{user}" for user in range(1000)])
    listed_item_ids = {item_id for recommendation in recommendations for item_id in recommendation.item_ids}
    assert listed_item_ids & {"last-week", "last-year"} == {"last-week"}


def test_lists_are_independent_of_arrival_order():
    """With equal weights, duplicates and cancelled purchases have no effect either."""
    rows = generate_clustered_purchases(baskets=1500, users=300)
    user_ids = sorted({user_id for user_id, _, _ in rows})
    stream_time = (T0 + 100 * DAY) * SECOND

    def compute_final_lists(batches):
        """Apply `batches` of (row, event_type) in turn, and rank all users after each."""
        index = Index(Settings())
        ranker = create_ranker(index)
        for batch in batches:
            batch_rows, event_types = zip(*batch, strict=True)
            index.apply_events(make_events(batch_rows, np.array(event_types)), stream_time)
            ranking = ranker.rank(index.users.get_indexes(user_ids))
        return ranking.to_lists(index.items.ids)

    cancelled_rows = [
        (user_id, f"t0-{row_index % 30}", time + 0.5)
        for row_index, (user_id, _, time) in enumerate(rows[::7])
    ]
    shuffled_events = [(row, EventType.PURCHASE) for row in rows * 2 + cancelled_rows]
    shuffled_events += [(row, EventType.CANCELLATION) for row in cancelled_rows]
    random.Random(2).shuffle(shuffled_events)
    ordered_events = [(row, EventType.PURCHASE) for row in rows]
    expected = compute_final_lists([ordered_events])
    assert compute_final_lists(batched(shuffled_events, 200, strict=False)) == expected


def test_future_purchases_do_not_leak():
    """Purchases after the stream time change neither other users' lists nor training on earlier baskets."""
    cutoff_time = T0 + 60 * DAY

    def compute_weights_and_lists(future_rows):
        index = Index(Settings())
        ranker = create_ranker(index)
        users = index.apply_events(make_events(select_rows_before(ROWS, cutoff_time)), cutoff_time * SECOND)
        if future_rows:
            index.apply_events(make_events(future_rows))
        assert ranker.train(1600) == 1600
        # A user's own future purchases are excluded from their list, so those users are not compared.
        other_users = users[index.users.ids[users] >= "u5"]
        return ranker.dump_weights(), ranker.rank(other_users).to_lists(index.items.ids)[:2]

    future_rows = [
        (user_id, item_id, time)
        for user_id, item_id, time in ROWS
        if time > cutoff_time + 2 * DAY and user_id < "u5"
    ]
    assert compute_weights_and_lists([]) == compute_weights_and_lists(future_rows)


def test_list_is_padded_beyond_candidate_limit():
    (recommendation,) = create_engine(ROWS, top=400).recommend(["u1"])
    assert len(set(recommendation.item_ids)) == 400
