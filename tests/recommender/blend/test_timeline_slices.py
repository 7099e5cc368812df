"""Interleaved binary searches in timelines, against NumPy."""

import numba
import numpy as np

from recommender.blend.timeline_slices import TimelineSlices, find_lower_bounds
from recommender.index.interactions import SALE


@numba.njit
def call_find_lower_bounds(sales, slices, slice_count):
    find_lower_bounds(sales, slices, slice_count)


def test_lower_bounds_match_searchsorted():
    rng = np.random.default_rng(0)
    slice_count = 500
    timelines = [np.sort(rng.integers(-50, 50, rng.choice([0, 1, 2, 7, 300]))) for _ in range(slice_count)]
    search_keys = rng.integers(-60, 60, slice_count)
    ends = np.cumsum([len(timeline) for timeline in timelines])
    sales = np.zeros(ends[-1], SALE)
    sales["sort_key"] = np.concatenate(timelines)
    slices = TimelineSlices.allocate(slice_count)
    slices.starts[1:slice_count] = ends[:-1]
    slices.ends[:slice_count] = ends
    slices.search_keys[:slice_count] = search_keys

    call_find_lower_bounds(sales, slices, slice_count)
    expected = [np.searchsorted(timeline, key) for timeline, key in zip(timelines, search_keys, strict=True)]
    assert (slices.lower_bounds - slices.starts)[:slice_count].tolist() == expected
