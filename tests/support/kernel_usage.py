"""Print the number of compilation events during a ranker's warm-up, and the kernels compiled after it.

Usage: python -m tests.support.kernel_usage RANKER
"""

import gc
import sys

import numpy as np
from numba.core import event
from numba.core.dispatcher import Dispatcher

from recommender.api.factory import create_ranker
from recommender.api.warm_up import warm_up_kernels
from recommender.events import Erasure, Events, ItemChange
from recommender.index.index import Index
from recommender.native.jit import UncheckedKernel
from recommender.ranking.protocol import Trainable
from recommender.ranking.query import RankingQuery
from recommender.settings import Settings
from recommender.structures.vocabulary import UNKNOWN
from store.event_log.log import _decode_events, _encode_events
from tests.support.generated_shops import generate_clustered_purchases

_EDGE_CASE_SETTINGS = {
    "repeats": True,
    "top": 1,
    "neighbours": 1,
    "launch_boundaries": [],
    "table": [[1, 2, 3]],
}


def _count_signatures():
    """Return the number of compiled signatures of every numba dispatcher in the process."""
    dispatchers = [instance for instance in gc.get_objects() if issubclass(type(instance), Dispatcher)]
    return {dispatcher: len(dispatcher.signatures) for dispatcher in dispatchers}


def _call_kernels(settings):
    """Apply, read, train and rank with batches of 0, 1, 2 and many events."""
    index = Index(settings)
    ranker = create_ranker(index)
    rows = generate_clustered_purchases(baskets=2000)
    for start, end in ((0, 0), (0, 1), (1, 3), (3, len(rows))):
        user_ids = [user_id for user_id, _, _ in rows[start:end]]
        item_ids = [item_id for _, item_id, _ in rows[start:end]]
        times_ms = np.array([seconds for _, _, seconds in rows[start:end]], np.int64) * 1000
        is_refund = np.arange(len(times_ms)) % 9 == 8
        events = Events.from_lines(user_ids, item_ids, times_ms, is_refund)
        events.erasures.extend(Erasure(user_id, 1) for user_id in user_ids[5:6])
        events.item_changes.extend(ItemChange(item_id, 0, {"available": False}) for item_id in item_ids[5:6])
        stream_time = int(rows[max(end - 1, 0)][2] * 1000)

        index.expire_interactions(end)
        # Events decoded from the log have read-only arrays, which numba types differently.
        users = index.apply_events(_decode_events(_encode_events(events), migrated_at=0), stream_time)
        index.get_rows(users)
        index.get_interactions(users)
        index.users.ids[users]

        index.compute_decayed_sales()
        if isinstance(ranker, Trainable):
            ranker.train()
        for user_batch in (users, users[::2], np.array([UNKNOWN], np.int32)):
            ranker.rank(user_batch)
        cart = index.items.get_known_indexes(item_ids[:2])
        allowed_items = index.items.get_known_indexes(item_ids)
        ranker.rank_query(UNKNOWN, RankingQuery(3, cart, allowed=allowed_items))


def main(ranker_name):
    # With checked dispatch, a call with new argument types compiles a new signature and is detected.
    UncheckedKernel.__call__ = lambda self, *arguments: self.checked(*arguments)
    with event.install_recorder("numba:compile") as recorder:
        warm_up_kernels(ranker_name)
    counts_after_warm_up = _count_signatures()
    for setting_values in ({}, _EDGE_CASE_SETTINGS):
        _call_kernels(Settings(ranker=ranker_name, **setting_values))
    compiled_later = [
        dispatcher.__name__
        for dispatcher, signature_count in _count_signatures().items()
        if signature_count != counts_after_warm_up.get(dispatcher, 0)
    ]
    print(len(recorder.buffer), compiled_later)


if __name__ == "__main__":
    main(sys.argv[1])
