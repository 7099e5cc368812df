"""The public `Recommender` class: ids, the clock, argument validation and thread safety."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.logs import generate_log
from recommender import Recommender, Settings
from tests.support.generated_shops import generate_clustered_purchases
from tests.support.pipeline_harness import DAY, T0

YEAR_2099 = 4_070_908_800  # an implausible timestamp


def test_empty_engine_returns_empty_results(ranker):
    engine = Recommender(Settings(ranker=ranker))
    engine.add_purchases([], [], [])
    engine.add_launches([], [])
    assert engine.recommend([]) == []
    assert engine.recommend(["unknown"])[0].item_ids == []
    assert engine.ratings("unknown") == {}
    assert engine.norm("unknown") == 0
    assert engine.neighbours("unknown") == {}


def test_unknown_user_gets_trending_items(ranker):
    """The query does not add the user to the index."""
    engine = Recommender(Settings(ranker=ranker))
    engine.add_purchases(["a", "b", "a"], ["x", "x", "y"], [T0 - 7 * DAY, T0, T0])
    (recommendation,) = engine.recommend(["unknown"])
    assert recommendation.item_ids == ["x", "y"]
    assert recommendation.reasons == ["trending"] * 2
    if ranker != "blend":
        assert recommendation.scores == pytest.approx([1 + np.exp(-1), 1])
    assert len(engine._index.users) == 2


def test_recommendation_has_value_semantics():
    """Later events do not change it, and it holds no data of the other users of its call."""
    user_ids = ["ann", "other-user"]
    engine = Recommender(Settings(ranker="pure"))
    engine.add_purchases(["ann", "bob", "bob"], ["mug", "mug", "tea"], [T0] * 3)
    recommendation, other_recommendation = engine.recommend(user_ids)
    unread_duplicate, _ = engine.recommend(user_ids)
    assert repr(recommendation) == (
        "Recommendation(user_id='ann', item_ids=['tea'], scores=[0.0], reasons=['neighbours'], "
        f"because=[None], as_of={float(T0)})"
    )

    engine.add_purchases(["bob"] * 50, range(50), [T0] * 50)
    assert unread_duplicate == recommendation
    assert copy.deepcopy(recommendation) == recommendation
    assert pickle.loads(pickle.dumps(unread_duplicate)) == recommendation
    assert recommendation not in (other_recommendation, engine.recommend(user_ids)[0], None)

    expected_fields = ["ann", ["tea"], [0], ["neighbours"], [None], T0]
    assert list(recommendation) == expected_fields
    assert list(recommendation._asdict().values()) == expected_fields
    assert len(recommendation) == 6
    assert recommendation[1] == ["tea"]
    assert recommendation[-2:] == ([None], T0)
    assert b"trending" not in pickle.dumps(recommendation)
    assert recommendation.scores is recommendation.scores


def test_integer_ids_equal_their_decimal_strings():
    """Leading zeros are significant."""
    engine = Recommender()
    engine.add_purchases(np.array([7, 7]), [1, "2"], np.array([T0, T0], np.int32))
    engine.add_purchases(np.array(["7", "007"]), [np.int64(3), 2**70], [T0, T0 + 0.5])
    assert list(engine.ratings(7)) == ["1", "2", "3"]
    assert list(engine.ratings("007")) == [str(2**70)]


def test_clock_is_monotonic():
    """It starts at the newest plausible purchase."""
    engine = Recommender()
    engine.add_purchases(["a", "misdated"], ["x", "y"], [T0, YEAR_2099])
    clock_values = [engine.recommend(["a"], at=time)[0].as_of for time in (None, T0 + DAY, T0, None)]
    assert clock_values == [T0, T0 + DAY, T0 + DAY, T0 + DAY]


def test_future_purchase_counts_as_one_sale(ranker):
    """It changes no other user's ratings."""
    engine = Recommender(Settings(ranker=ranker))
    engine.add_purchases(["a", "b", "a"], ["popular", "popular", "old"], [T0, T0, T0 - 700 * DAY])
    engine.recommend([])
    ratings_before = engine.ratings("a")
    engine.add_purchases(["misdated"], ["old"], [YEAR_2099])
    (recommendation,) = engine.recommend(["unknown"])
    assert recommendation.item_ids == ["popular", "old"]
    if ranker != "blend":
        assert recommendation.scores == pytest.approx([2, 1])
    assert engine.ratings("a") == ratings_before


def test_owner_of_all_trending_items_gets_full_list():
    engine = Recommender()
    bestsellers = [f"bestseller-{index}" for index in range(300)]
    new_item_ids = [f"new-{index:02}" for index in range(12)]
    engine.add_purchases(["collector"] * 300, bestsellers, [T0] * 300)
    engine.add_launches(new_item_ids, [T0 - age for age in range(12)])
    assert engine.recommend(["collector"])[0].item_ids == new_item_ids[:10]


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ((["a"], ["x", "y"], [T0]), ValueError, "equally long"),
        (("ab", ["x", "y"], [T0, T0]), TypeError, "sequence of ids"),
        (({"a", "b"}, ["x", "y"], [T0, T0]), TypeError, "not set"),
        ((["a", "b"], ["x", "x"], [T0, 0]), ValueError, "before 1990"),
        (([1.0], ["x"], [T0]), TypeError, "not float"),
        (([None], ["x"], [T0]), TypeError, "not NoneType"),
        (([True], ["x"], [T0]), TypeError, "not bool"),
        ((["a"], [""], [T0]), ValueError, "empty id"),
        ((["a"], ["x"], [T0 * 1000]), ValueError, "milliseconds"),
        ((["a"], ["x"], [float("nan")]), ValueError, "Unix seconds"),
        ((["a"], ["x"], ["2024-01-01"]), TypeError, "Unix seconds"),
    ],
)
def test_add_purchases_rejects_invalid_arguments(arguments, error_type, message):
    """The engine is left unchanged."""
    engine = Recommender()
    with pytest.raises(error_type, match=message):
        engine.add_purchases(*arguments)
    assert engine.recommend(["unknown"], at=T0)[0].item_ids == []


def test_recommend_is_thread_safe():
    log = generate_log(20_000)
    engine = Recommender()
    engine.add_purchases(log.user_ids, log.item_ids, log.times)
    user_ids = sorted(set(log.user_ids))
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(engine.recommend, [user_ids] * 8))
    assert results == [engine.recommend(user_ids)] * 8


def test_import_loads_no_server_library():
    script = "import sys; from recommender import Recommender; print({'faust', 'redis'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_rating_matrix_equals_rows():
    engine = Recommender(Settings(ranker="paper"))
    assert engine.get_rating_matrix().matrix.shape == (0, 0)
    buyer_ids, sold_item_ids, times = zip(*generate_clustered_purchases(baskets=300, users=50), strict=True)
    engine.add_purchases(buyer_ids, sold_item_ids, times)
    engine.add_launches(["unsold", "future"], [min(times), max(times) + 10**6])

    matrix, user_ids, item_ids = engine.get_rating_matrix()
    assert user_ids.tolist() == sorted(set(buyer_ids))
    assert item_ids.tolist() == sorted({*sold_item_ids, "unsold"})
    assert matrix.has_canonical_format
    for user_id, row in zip(user_ids, matrix.toarray(), strict=True):
        assert dict(zip(item_ids[row > 0], row[row > 0], strict=True)) == engine.ratings(user_id)

    aged = engine.get_rating_matrix(at=max(times) + 10**8)
    assert set(aged.matrix.data) == {0.7}
    assert "future" in aged.item_ids
    assert matrix.data.max() == 3.3
