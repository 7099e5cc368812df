"""The index's capacity limits, long buyer lists and expiry."""

import numpy as np
import pytest

from recommender import Settings
from recommender.events import DAY, Erasure, Events
from recommender.index.index import Index
from recommender.index.interactions import MAX_SORT_KEY_TIME
from recommender.structures import ragged_array

NOW = 20_000 * DAY


def test_index_rejects_overflowing_input(monkeypatch):
    """A batch with an out-of-range time or too many purchases stores no interactions."""
    index = Index(Settings())
    with pytest.raises(ValueError, match="from 1970"):
        index.apply_events(Events.from_lines(["a", "a"], ["x", "y"], np.array([NOW, MAX_SORT_KEY_TIME + 1])))

    extreme_times = [-MAX_SORT_KEY_TIME, MAX_SORT_KEY_TIME]
    index.apply_events(Events.from_lines(["a", "a"], ["x", "y"], np.array(extreme_times)))
    monkeypatch.setattr(ragged_array, "MAX_ENTRIES", 10)
    with pytest.raises(OverflowError, match="maximum is 10 purchases"):
        index.apply_events(Events.from_lines(["a"] * 10, ["x"] * 10, np.arange(10)))

    interactions = index.get_interactions(np.array([0]))[0]
    assert interactions["time"].tolist() == extreme_times


def test_buyer_list_exceeds_row_offset_range():
    """Buyers are updated and erased in a list that is longer than a row entry's offset field can address."""
    index = Index(Settings(ranker="paper"))
    user_count = 140_000
    user_ids = [f"u{user}" for user in range(user_count)]
    ages = np.arange(user_count) % 3 * 20 * DAY
    index.apply_events(Events.from_lines(user_ids, ["bestseller"] * user_count, NOW - ages), NOW)
    index.apply_events(Events(erasures=[Erasure(user_id, NOW) for user_id in user_ids[::7]]), NOW + 25 * DAY)
    # Each entry is a user and the time group of their purchase.
    expected = [(user, 2 - user % 3) for user in range(user_count) if user % 7]
    assert sorted(index.arrays.buyers.get_list(0).tolist()) == expected


def test_expire_interactions_returns_affected_users():
    rng = np.random.default_rng(0)
    line_count = 400
    end_time = 50
    user_ids = [f"u{user}" for user in rng.integers(100, size=line_count)]
    times = rng.integers(end_time, size=line_count)
    is_refund = rng.random(line_count) < 0.3
    index = Index(Settings())
    index.apply_events(Events.from_lines(user_ids, ["x"] * line_count, times, is_refund), end_time)

    users = index.users.get_indexes(user_ids)
    for cutoff_time in range(end_time):
        expected = np.unique(users[times == cutoff_time]).tolist()
        assert index.expire_interactions(cutoff_time).tolist() == expected
    assert not index.has_interactions(users).any()
