"""Accuracy metrics of lists against the items that were bought afterwards.

`lists` is a matrix of item indexes with one list in each row, padded with UNKNOWN. `relevant_items` holds a
non-empty array of item indexes for each row.
"""

from typing import NamedTuple

import numpy as np

from recommender.native.arrays import Array
from recommender.structures.vocabulary import UNKNOWN

_BOOTSTRAP_SAMPLE_COUNT = 200
_Z_SCORE_95 = 1.96
_DECIMALS = 6
_ITEM_INDEX_BITS = 32


class Estimate(NamedTuple):
    """A value and its 95% confidence interval."""

    value: float
    low: float
    high: float


class Accuracy(NamedTuple):
    """The metrics of a set of lists."""

    hits: Estimate  # the total over all lists
    precision: Estimate  # hits divided by the list capacity, so that a short list has no advantage
    recall: Estimate
    ndcg: Estimate
    coverage: Estimate  # the fraction of the catalogue that appears in any list
    items_listed: int


def compute_hit_mask(lists: Array, relevant_items: list[Array]) -> Array:
    """Return a mask of the entries of `lists` that are among their row's `relevant_items`."""
    relevant_rows = np.repeat(np.arange(len(relevant_items)), _get_lengths(relevant_items))
    relevant_keys = (relevant_rows << _ITEM_INDEX_BITS) | np.concatenate(relevant_items).astype(np.int64)
    listed_keys = (np.arange(len(lists))[:, None] << _ITEM_INDEX_BITS) | lists.clip(0)
    hit_mask: Array = np.isin(listed_keys, relevant_keys) & (lists != UNKNOWN)
    return hit_mask


def compute_ndcg(lists: Array, relevant_items: list[Array]) -> Array:
    """Return the NDCG of each row of `lists`, with binary relevance. An empty list scores 0."""
    discounts = 1 / np.log2(np.arange(lists.shape[1]) + 2)
    ideal_hit_counts = np.minimum(_get_lengths(relevant_items), len(discounts))
    ideal_dcg = discounts.cumsum()[ideal_hit_counts - 1]
    ndcg: Array = compute_hit_mask(lists, relevant_items) @ discounts / ideal_dcg
    return ndcg


def compute_accuracy(
    lists: Array, relevant_items: list[Array], users: Array, catalogue_size: int
) -> Accuracy:
    """Return the metrics of `lists`, with bootstrap confidence intervals.

    `users` holds the user of each row. The bootstrap resamples users and not rows, because one user's baskets
    are correlated. `catalogue_size` is the denominator of coverage.
    """
    hit_counts = compute_hit_mask(lists, relevant_items).sum(axis=1)
    ndcg = compute_ndcg(lists, relevant_items)
    recall = hit_counts / _get_lengths(relevant_items)

    def compute_metrics(row_weights: Array) -> list[float]:
        """Return hits, precision, recall, NDCG and coverage."""
        listing_counts = np.bincount(lists[row_weights > 0].ravel() - UNKNOWN)[1:]  # Bin 0 is the padding.
        mean_hit_count = np.average(hit_counts, weights=row_weights)
        return [
            mean_hit_count * len(hit_counts),
            mean_hit_count / lists.shape[1],
            np.average(recall, weights=row_weights),
            np.average(ndcg, weights=row_weights),
            np.count_nonzero(listing_counts) / catalogue_size,
        ]

    distinct_users, inverse = np.unique(users, return_inverse=True)
    user_count = len(distinct_users)
    rng = np.random.default_rng(0)
    samples = []
    for _ in range(_BOOTSTRAP_SAMPLE_COUNT):
        draw_counts = np.bincount(rng.integers(user_count, size=user_count), minlength=user_count)
        samples.append(compute_metrics(draw_counts[inverse]))
    margins = _Z_SCORE_95 * np.std(samples, axis=0)

    values = np.array(compute_metrics(np.ones(len(lists))))
    lower_bounds = (values - margins).clip(0)
    upper_bounds = (values + margins).clip(max=[np.inf, 1, 1, 1, 1])  # Only hits is not a fraction.
    estimates = [
        Estimate(*row) for row in np.round([values, lower_bounds, upper_bounds], _DECIMALS).T.tolist()
    ]
    hits, precision, mean_recall, mean_ndcg, coverage = estimates
    return Accuracy(hits, precision, mean_recall, mean_ndcg, coverage, int((lists != UNKNOWN).sum()))


def _get_lengths(arrays: list[Array]) -> Array:
    return np.array([len(array) for array in arrays], np.int64)
