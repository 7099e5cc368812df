"""The accuracy metrics, on an example small enough to calculate directly."""

import math

import numpy as np
import pytest

from recommender.evaluation.metrics import compute_accuracy


def test_metrics_match_worked_example():
    """The second list is empty, and still counts in every denominator."""
    lists = np.array([[5, 1, 2], [-1, -1, -1]])
    relevant_items = [np.array([1, 2, 3, 4]), np.array([0])]
    accuracy = compute_accuracy(lists, relevant_items, np.array([0, 1]), catalogue_size=6)

    dcg = 1 / math.log2(3) + 1 / 2
    ideal_dcg = 1 + 1 / math.log2(3) + 1 / 2
    expected_ndcg = dcg / ideal_dcg / 2
    expected = {"hits": 2, "precision": 2 / 6, "recall": 0.25, "ndcg": expected_ndcg, "coverage": 0.5}
    assert {name: getattr(accuracy, name).value for name in expected} == pytest.approx(expected, abs=1e-6)
    assert accuracy.ndcg.low < expected_ndcg < accuracy.ndcg.high
    assert accuracy.items_listed == 3
