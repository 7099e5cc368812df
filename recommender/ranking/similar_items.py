"""Item-to-item similarity, as the cosine of two items' buyer sets with shrinkage.

score(a, b) = shared buyers / (sqrt(buyers of a * buyers of b) + _SHRINKAGE)
"""

import numpy as np

from recommender.index.index import Index
from recommender.ranking.query import RankingQuery

_MAX_SAMPLED_BUYERS = 1000
_MAX_ROW_LENGTH = 2000  # A longer row belongs to a shared guest account, and carries no signal.
_SHRINKAGE = 3  # Prevents two rare items with one shared buyer from ranking first.


def find_similar_items(index: Index, item: int, query: RankingQuery) -> list[tuple[int, float]]:
    """Return up to `query.top` pairs of item index and similarity to `item`, best first, with ties by id."""
    arrays = index.arrays
    all_buyers = arrays.buyers.get_list(item)
    buyers = all_buyers[arrays.rows.get_lengths(all_buyers["user"]) <= _MAX_ROW_LENGTH]
    sampled_fraction = min(_MAX_SAMPLED_BUYERS / max(len(buyers), 1), 1)
    if sampled_fraction < 1:
        most_recent = np.argpartition(buyers["group"], -_MAX_SAMPLED_BUYERS)[-_MAX_SAMPLED_BUYERS:]
        buyers = buyers[most_recent]

    row_entries, _ = arrays.rows.gather(buyers["user"].astype(np.int64))
    shared_counts = np.bincount(row_entries["item"], minlength=len(arrays.items))
    shared_counts[item] = 0
    exclusion_mask = np.zeros(len(arrays.items), bool)
    with query.apply_exclusions(exclusion_mask):
        candidates = np.flatnonzero((shared_counts > 0) & arrays.items["eligible"] & ~exclusion_mask)

    buyer_counts = arrays.buyers.get_lengths(candidates).astype(float)
    estimated_shared_counts = np.minimum(shared_counts[candidates] / sampled_fraction, buyer_counts)
    scores = estimated_shared_counts / (np.sqrt(len(all_buyers) * buyer_counts) + _SHRINKAGE)
    if len(candidates) > query.top:
        reaches_threshold = scores >= np.partition(scores, -query.top)[-query.top]
        candidates = candidates[reaches_threshold]
        scores = scores[reaches_threshold]
    order = np.lexsort((index.items.ids[candidates], -scores))[: query.top]
    return list(zip(candidates[order].tolist(), scores[order].tolist(), strict=True))
