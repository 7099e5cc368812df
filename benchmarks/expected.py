"""The expected final lists of a worker, computed in process."""

import redis

from benchmarks.logs import PurchaseLog
from recommender import Settings
from recommender.api.factory import create_ranker
from recommender.events import SECOND
from recommender.index.index import Index
from recommender.ranking.protocol import Trainable
from store.core.keys import Keys


def compute_expected_lists(
    log: PurchaseLog, settings: Settings, redis_url: str, prefix: str
) -> dict[str, list[str]]:
    """Return the item ids of each user's list at the end of `log` under `settings`, by user id.

    Blend's weights depend on the arrival of events, so they are read from the store at `redis_url`, `prefix`.
    """
    index = Index(settings)
    users = index.apply_events(log.to_events(), max(log.times) * SECOND)
    ranker = create_ranker(index)
    with redis.from_url(redis_url) as client:
        weights = client.get(Keys.from_prefix(prefix).weights)
    if isinstance(weights, bytes) and isinstance(ranker, Trainable):
        ranker.load_weights(weights)
    item_id_lists = ranker.rank(users).to_lists(index.items.ids)[0]
    return dict(zip(index.users.ids[users], item_id_lists, strict=True))
