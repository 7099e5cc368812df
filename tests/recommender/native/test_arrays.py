"""Array growth and multi-key sorting."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from recommender.native.arrays import argsort_by_keys, ensure_capacity

KEY_TUPLES = st.tuples(st.sampled_from([0, 1, 2**32 - 1]), st.integers(0, 2), st.integers(-(2**62), 2**62))


def test_ensure_capacity_preserves_contents():
    """A large array has under 1% unused capacity, and growing a slice does not overwrite its base array."""
    step = 1000
    array = np.zeros((0, 3), np.int64)
    for length in range(step, 200_000, step):
        array = ensure_capacity(array, length, -1)
        assert (array[length - step :] == -1).all()
        array[length - step : length] = length
    assert len(array) < length * 1.01
    assert len(ensure_capacity(array[:100_000], 100_001, 7)) > 100_000
    assert (array[:length, 0] == np.arange(length) // step * step + step).all()


@given(st.lists(KEY_TUPLES))
def test_argsort_by_keys_matches_tuple_order(rows):
    key_columns = np.array(rows, np.int64).reshape(-1, 3).T
    assert [rows[index] for index in argsort_by_keys(*key_columns)] == sorted(rows)
