"""Approximate top-k selection, against exact selection."""

import numba
import numpy as np
import pytest

from recommender.blend.approximate_top_k import ApproximateTopK, select_largest


@numba.njit
def call_select_largest(selection, value_count, target_count):
    return select_largest(selection, value_count, target_count)


@pytest.mark.parametrize("seed", range(40))
def test_select_largest_keeps_top_nonzero_values(seed):
    """No dropped value exceeds a selected one by 4% or more."""
    rng = np.random.default_rng(seed)
    value_count = rng.integers(1, 900)
    target_count = rng.integers(1, 300)
    values = np.exp(rng.normal(0, rng.choice([0, 1, 10]), value_count))
    values *= rng.random(value_count) < 0.8
    selection = ApproximateTopK.allocate(value_count)
    selection.indexes[:] = np.arange(value_count)
    selection.values[:] = values

    selected_count = call_select_largest(selection, value_count, target_count)
    selected = selection.indexes[:selected_count]
    assert len(set(selected)) == min(target_count, np.count_nonzero(values))
    assert values[selected].min(initial=np.inf) * 1.04 > np.delete(values, selected).max(initial=0)
