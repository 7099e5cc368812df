"""Generated purchase histories with a known structure, and their offline evaluation."""

import numpy as np

from recommender import Settings
from recommender.evaluation.history import History
from recommender.evaluation.metrics import compute_ndcg
from recommender.evaluation.replay import ReplayEvaluator
from recommender.events import Events
from recommender.index.index import Index
from tests.support.pipeline_harness import DAY, T0

_DURATION = 100 * DAY
_CLUSTER_COUNT = 10
_ITEMS_PER_CLUSTER = 30
_POPULARITY_EXPONENT = 0.7
_TREND_DURATION = 4 * DAY
_ITEMS_PER_TREND = 6


def generate_clustered_purchases(seed=0, baskets=5000, users=1000, taste=0.8):
    """Return (user_id, item_id, seconds) rows in time order, for `baskets` baskets of `users` users.

    Each user belongs to one cluster. A purchase is of an item of that cluster with probability `taste`, and
    otherwise of an item of the current short-lived trend.
    """
    rng = np.random.default_rng(seed)
    item_weights = 1 / np.arange(1, _ITEMS_PER_CLUSTER + 1) ** _POPULARITY_EXPONENT
    item_probabilities = item_weights / item_weights.sum()
    rows = []
    for elapsed in np.sort(rng.integers(_DURATION, size=baskets)).tolist():
        user = int(rng.integers(users))
        for _ in range(rng.integers(1, 4)):
            cluster_item = f"t{user % _CLUSTER_COUNT}-{rng.choice(_ITEMS_PER_CLUSTER, p=item_probabilities)}"
            trend_item = f"craze{elapsed // _TREND_DURATION}-{rng.integers(_ITEMS_PER_TREND)}"
            item_id = cluster_item if rng.random() < taste else trend_item
            rows.append((f"u{user}", item_id, T0 + elapsed))
    return rows


def build_history(rows):
    """Return the `History` of (user_id, item_id, seconds) `rows`."""
    user_ids, item_ids, seconds = zip(*rows, strict=True)
    times_ms = np.rint(np.array(seconds) * 1000).astype(np.int64)
    index = Index(Settings(ranker="pure"))
    index.apply_events(Events.from_lines(user_ids, item_ids, times_ms))
    return History.from_index(index)


def compute_replay_ndcg(rows, **setting_values):
    """Return the mean NDCG of a replay of `rows` under `Settings(**setting_values)`."""
    settings = Settings(**setting_values)
    evaluator = ReplayEvaluator(build_history(rows), settings)
    return compute_ndcg(evaluator.compute_lists(settings), evaluator.relevant_items).mean()
