"""The result types of `Recommender.recommend` and `Recommender.recommend_arrays`."""

import copy
import pickle

import numpy as np
import pytest

from recommender import Recommendation, Recommender, Settings
from recommender.api.recommendation import RecommendationArrays

NOW = 1_700_000_000
DAY = 86_400


def create_engine(ranker="pure", top=3):
    """Return an engine with 3 items, of which ann owns 1, bob 2 and cat all."""
    engine = Recommender(Settings(ranker=ranker, top=top))
    engine.add_purchases(
        ["ann", "bob", "bob", "cat", "cat", "cat"], ["mug", "mug", "tea", "mug", "tea", "jam"], [NOW] * 6
    )
    return engine


def test_recommendation_is_named_tuple():
    (recommendation,) = create_engine().recommend(["cat"])
    assert type(recommendation) is Recommendation
    assert recommendation == ("cat", [], [], [], [], NOW)
    assert recommendation._fields == ("user_id", "item_ids", "scores", "reasons", "because", "as_of")
    assert recommendation._replace(user_id="dan").user_id == "dan"
    assert pickle.loads(pickle.dumps(recommendation)) == recommendation


def test_recommendations_share_no_lists():
    first, second = create_engine().recommend(["ann", "ann"])
    expected = copy.deepcopy(second)
    for values in (first.item_ids, first.scores, first.reasons, first.because):
        values.clear()
    assert second == expected


def test_arrays_pad_short_lists(ranker):
    arrays = create_engine(ranker).recommend_arrays(["unknown", "ann", "bob", "cat"])
    assert type(arrays) is RecommendationArrays
    assert arrays.lengths.tolist() == [3, 2, 1, 0]
    assert arrays.item_ids[2:].tolist() == [["jam", None, None], [None, None, None]]
    is_padding = np.arange(3) >= arrays.lengths[:, None]
    assert np.array_equal(np.equal(arrays.item_ids, None), is_padding)
    assert np.array_equal(np.equal(arrays.reasons, None), is_padding)
    assert set(arrays.because[is_padding]) == {None}
    assert set(arrays.scores[is_padding]) == {0}


@pytest.mark.parametrize("top", [1, 3])
def test_arrays_match_recommendations(ranker, top):
    """With `top` 1 all lists are full, and with `top` 3 some are short."""
    engine = create_engine(ranker, top)
    user_ids = ["bob", "unknown", "ann", "bob"]
    arrays = engine.recommend_arrays(user_ids)
    expected = [
        Recommendation(
            user_id=user_ids[row],
            item_ids=arrays.item_ids[row, :length].tolist(),
            scores=arrays.scores[row, :length].tolist(),
            reasons=arrays.reasons[row, :length].tolist(),
            because=arrays.because[row, :length].tolist(),
            as_of=arrays.as_of,
        )
        for row, length in enumerate(arrays.lengths)
    ]
    assert engine.recommend(user_ids) == expected


def test_arrays_name_causing_purchase():
    engine = Recommender(Settings(ranker="blend"))
    for buyer in range(20):
        engine.add_purchases([buyer, buyer], ["mug", "tea"], [NOW + buyer] * 2)
    engine.add_purchases(["ann"], ["mug"], [NOW + 20])
    arrays = engine.recommend_arrays(["ann"])
    assert arrays.item_ids[0, 0] == "tea"
    assert arrays.because[0, 0] == "mug"


@pytest.mark.parametrize("user_count", [0, 1, 5])
def test_array_shapes_and_dtypes(user_count):
    arrays = create_engine(top=4).recommend_arrays(np.arange(user_count))
    assert arrays.user_ids.tolist() == [str(user) for user in range(user_count)]
    assert [(array.shape, array.dtype) for array in arrays[:-1]] == [
        ((user_count,), object),
        ((user_count, 4), object),
        ((user_count, 4), np.float64),
        ((user_count, 4), object),
        ((user_count, 4), object),
        ((user_count,), np.int64),
    ]


def test_arrays_of_empty_engine(ranker):
    arrays = Recommender(Settings(ranker=ranker, top=2)).recommend_arrays(["ann"])
    assert arrays.item_ids.tolist() == [[None, None]]
    assert arrays.lengths.tolist() == [0]
    assert arrays.as_of is None


def test_recommend_arrays_advances_clock():
    engine = create_engine()
    assert engine.recommend_arrays(["ann"]).as_of == NOW
    assert engine.recommend_arrays(["ann"], at=NOW + DAY).as_of == NOW + DAY
    assert engine.recommend_arrays(["ann"], at=NOW).as_of == NOW + DAY


def test_arrays_share_no_memory_with_engine(ranker):
    engine = create_engine(ranker)
    expected = engine.recommend(["ann"])
    arrays = engine.recommend_arrays(["ann"])
    for array in arrays[:-1]:
        array.fill(-1)
    assert engine.recommend(["ann"]) == expected
    for array in arrays[:-1]:
        assert (array == -1).all()


@pytest.mark.parametrize(
    ("user_ids", "at", "error_type", "message"),
    [
        ("ann", NOW + DAY, TypeError, "user_ids must be a sequence"),
        ([""], NOW + DAY, ValueError, "user_ids has an empty id"),
        (["ann"], NOW * 1000, ValueError, "at must be Unix seconds"),
    ],
)
def test_recommend_arrays_rejects_invalid_arguments(user_ids, at, error_type, message):
    engine = create_engine()
    with pytest.raises(error_type, match=message):
        engine.recommend_arrays(user_ids, at)
    assert engine.recommend_arrays([]).as_of == NOW
