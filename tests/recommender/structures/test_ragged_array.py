"""`RaggedArray`, against a list of lists."""

import numpy as np

from recommender.structures.ragged_array import RaggedArray


def test_ragged_array_matches_nested_lists():
    """While its lists grow and are cleared, it uses under 15% more space than its entries."""
    rng = np.random.default_rng(0)
    array = RaggedArray.empty(np.dtype("u4")).ensure_list_count(3000)
    lists = [[] for _ in array.spans]
    for _ in range(300):
        keys = (rng.random(1000) ** 2 * len(lists)).astype(int)
        array, growths = array.reserve_entries(keys)
        key_counts = zip(*np.unique(keys, return_counts=True), strict=True)
        assert sorted(growths.tolist()) == [(key, len(lists[key]), count) for key, count in key_counts]

        for key, old_length, added_count in growths.tolist():
            lists[key] += rng.integers(2**32, size=added_count).tolist()
            array.spans["length"][key] += added_count
            array.get_list(key)[old_length:] = lists[key][old_length:]
        cleared_key = rng.integers(len(lists))
        lists[cleared_key] = []
        array.spans["length"][cleared_key] = 0

    entries, lengths = array.gather(np.arange(len(lists)))
    assert [values.tolist() for values in np.split(entries, lengths.cumsum()[:-1])] == lists
    assert (array.spans["start"] + lengths).max() < 1.15 * len(entries)
