"""The inputs and scratch buffers of the kernels that compute features."""

from typing import NamedTuple

import numpy as np

from recommender.blend.approximate_top_k import ApproximateTopK
from recommender.blend.feature_table import CANDIDATE_FEATURE_COUNT, FIRST_REPEAT_ROW, USER_FEATURE_COUNT
from recommender.blend.neighbours import MAX_HISTORY_ITEMS, NeighbourState
from recommender.blend.popularity import RISING, STEADY, PopularityRankings
from recommender.blend.signals import SIGNAL_COUNT, SIGNAL_SLOT_COUNT, SignalBuffers
from recommender.blend.timeline_slices import TimelineSlices
from recommender.blend.timelines import Timelines
from recommender.index.time_groups import TimeGroups
from recommender.native.arrays import Array, ensure_capacity
from recommender.native.simd import DOUBLE_VECTOR_WIDTH, allocate_aligned_zeros

MAX_REPEAT_CANDIDATES = 100
MAX_SIGNAL_CANDIDATES = 200
CANDIDATES_PER_POPULARITY_RANKING = 30
MAX_CANDIDATES = 14 * DOUBLE_VECTOR_WIDTH  # The model processes whole vectors of candidates.

_MAX_POPULAR_CANDIDATES = (STEADY - RISING + 1) * CANDIDATES_PER_POPULARITY_RANKING
assert MAX_REPEAT_CANDIDATES + MAX_SIGNAL_CANDIDATES + _MAX_POPULAR_CANDIDATES <= MAX_CANDIDATES, (
    "the candidates of all sources must fit MAX_CANDIDATES"
)

# One user's purchases of one item.
_REPEAT_STATISTICS_DTYPE = np.dtype(
    [
        ("count", "f4"),
        ("decayed_count", "f4"),  # A purchase's weight decays with each later basket of the user.
        ("first_time", "i8"),
        ("last_time", "i8"),
    ]
)


class CandidateFeatures(NamedTuple):
    """The model's input for one user, and the scratch buffers from which it is computed."""

    candidates: TimelineSlices  # the candidate items (`keys`) and their sales
    history_items: TimelineSlices  # the user's latest items, newest first, and their sales
    values: Array  # by candidate feature and candidate
    active_feature_count: int  # Later rows of `values` are zero.
    user_features: Array
    signal_totals: Array  # by signal: its sum over items; without `repeats`, over those not excluded
    selection: ApproximateTopK
    repeat_statistics: Array  # by item, only with `repeats`; counts are zero between lists

    @classmethod
    def allocate(cls, repeats: bool) -> CandidateFeatures:
        """Return zeroed buffers. The repeat-purchase features are active only if `repeats` is set."""
        values = allocate_aligned_zeros(CANDIDATE_FEATURE_COUNT * MAX_CANDIDATES)
        return cls(
            candidates=TimelineSlices.allocate(MAX_CANDIDATES),
            history_items=TimelineSlices.allocate(MAX_HISTORY_ITEMS),
            values=values.reshape(CANDIDATE_FEATURE_COUNT, MAX_CANDIDATES),
            active_feature_count=CANDIDATE_FEATURE_COUNT if repeats else FIRST_REPEAT_ROW,
            user_features=np.zeros(USER_FEATURE_COUNT, np.float32),
            signal_totals=np.zeros(SIGNAL_COUNT, np.float32),
            selection=ApproximateTopK.allocate(SIGNAL_SLOT_COUNT),
            repeat_statistics=np.zeros(0, _REPEAT_STATISTICS_DTYPE),
        )

    def ensure_item_capacity(self, item_count: int) -> CandidateFeatures:
        """Return these buffers with `repeat_statistics` grown to at least `item_count` entries."""
        return self._replace(repeat_statistics=ensure_capacity(self.repeat_statistics, item_count))


class FeatureContext(NamedTuple):
    """All state that feature computation reads or writes, as one kernel argument."""

    time_groups: TimeGroups
    items: Array  # the index's item records
    timelines: Timelines
    popularity: PopularityRankings
    item_state: Array  # alias of `popularity.blocks.item_state`
    neighbour_state: NeighbourState
    signals: SignalBuffers
    features: CandidateFeatures
    repeats: bool
    max_voters: int
