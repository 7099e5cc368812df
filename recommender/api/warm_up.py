"""Load or compile the numba kernels before a pipeline starts."""

import numpy as np

from recommender.api.factory import create_ranker
from recommender.events import Events, EventType, ItemChange
from recommender.index.index import Index
from recommender.policies.refresh_scheduler import RefreshScheduler
from recommender.ranking.protocol import Trainable
from recommender.settings import Settings
from recommender.structures.vocabulary import UNKNOWN


def warm_up_kernels(*ranker_names: str) -> None:
    """Call the kernels that a pipeline uses with each of `ranker_names`, on an index of one user and item.

    With an empty kernel cache this compiles for seconds, which would stall a running pipeline.
    """
    for ranker_name in ranker_names:
        index = Index(Settings.model_validate({"ranker": ranker_name}))
        purchase = Events.from_lines(["user"], ["item"], np.ones(1, np.int64))
        refund = Events.from_lines(["user"], ["item"], np.zeros(1, np.int64), EventType.REFUND)
        index.apply_events(Events(item_changes=[ItemChange("item", 0, {})]))
        index.apply_events(purchase, 1)
        users = index.apply_events(refund)
        index.get_interactions(users)
        index.get_rows(users)
        index.compute_decayed_sales()
        index.expire_interactions(-1)

        scheduler = RefreshScheduler(index)
        ranker = create_ranker(index)
        scheduler.add_users(np.ones(1, bool))
        if isinstance(ranker, Trainable):
            ranker.train()
        no_indexes = np.full((1, 1), UNKNOWN, np.int32)
        scheduled_users, _ = scheduler.pop_batch(
            no_indexes, no_indexes, touched_limit=1, compute_scan_limit=lambda _: 1
        )
        ranker.rank(scheduled_users)
