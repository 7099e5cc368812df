"""Helpers for tests that use the `recommender` package directly. Rows are (user_id, item_id, seconds)."""

import numpy as np
import pytest

from recommender import Recommender, Settings
from recommender.events import SECOND, Events


def create_engine(rows, **setting_values):
    """Return a `Recommender` with `Settings(**setting_values)` and the purchases `rows`."""
    engine = Recommender(Settings(**setting_values))
    add_rows(engine, rows)
    return engine


def add_rows(engine, rows):
    """Add the purchases `rows` to `engine` in one call."""
    user_ids, item_ids, seconds = zip(*rows, strict=True)
    engine.add_purchases(user_ids, item_ids, seconds)


def make_events(rows, is_refund=False):
    """Return `rows` as input for an `Index`. `is_refund` is one boolean, or an array with one per row."""
    user_ids, item_ids, seconds = zip(*rows, strict=True)
    return Events.from_lines(user_ids, item_ids, np.array(seconds) * SECOND, is_refund)


def get_neighbour_scores(recommendation):
    """Return the scores of the items of `recommendation` that neighbours voted for, by item id."""
    voted_count = recommendation.reasons.count("neighbours")
    return dict(zip(recommendation.item_ids[:voted_count], recommendation.scores, strict=False))


def assert_scores_match(actual, expected):
    """Assert that the dicts `actual` and `expected` have the same key order, and values within 1e-9."""
    assert list(actual) == list(expected)
    assert actual == pytest.approx(expected, abs=1e-9)
