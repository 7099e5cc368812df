"""Which baskets are queued for training."""

import numpy as np

from recommender import Settings
from recommender.api.factory import create_ranker
from recommender.blend.training_queue import MAX_QUEUED_BASKETS, TrainingQueue
from recommender.index.index import Index
from recommender.index.index_arrays import SALE_CHANGE
from tests.support.engines import make_events
from tests.support.pipeline_harness import DAY, T0


def test_queue_keeps_newest_distinct_baskets():
    rng = np.random.default_rng(0)
    user_count = 50
    change_count = 500_000
    user_hashes = rng.integers(9, size=user_count)
    changes = np.ones(change_count, SALE_CHANGE)
    changes["user"] = rng.integers(user_count, size=change_count)
    changes["time"] = rng.integers(2000, size=change_count)
    queue = TrainingQueue()
    queue.add_changes(changes, user_hashes)

    sort_keys = sorted({(time, user_hashes[user], user) for user, _, time, _ in changes.tolist()})
    expected = [(time, user) for time, _, user in sort_keys[-MAX_QUEUED_BASKETS:]]
    baskets = queue.pop_baskets(MAX_QUEUED_BASKETS, MAX_QUEUED_BASKETS, user_hashes)
    assert baskets[["time", "user"]].tolist() == expected


def test_split_and_late_baskets_train_once():
    """A second line does not queue its basket again, but an older basket that arrives late is queued."""
    index = Index(Settings())
    ranker = create_ranker(index)
    basket_counts = []
    for row in [("a", "x", T0), ("a", "y", T0), ("a", "x", T0 - DAY)]:
        index.apply_events(make_events([row]))
        basket_counts.append(ranker.train())
    assert basket_counts == [1, 0, 1]
