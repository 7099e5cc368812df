"""The progress of the full scan."""

import numpy as np

from recommender import Settings
from recommender.events import Events
from recommender.index.index import Index
from recommender.policies.refresh_scheduler import RefreshScheduler, ScanProgress
from tests.support.pipeline_harness import T0

USER_COUNT = 40


def test_scanned_position_advances_while_index_changes():
    index = Index(Settings(ranker="paper"))
    user_ids = [f"u{user}" for user in range(USER_COUNT)]
    index.apply_events(Events.from_lines(user_ids, user_ids, np.full(USER_COUNT, T0 * 1000)), T0 * 1000)
    scheduler = RefreshScheduler(index)
    scheduler.add_users(np.ones(USER_COUNT, bool))
    progress = ScanProgress(scheduler)
    no_users = np.zeros(0, np.int64)
    empty_lists = np.full((USER_COUNT, 1), -1, np.int32)
    ranked_positions = np.zeros(USER_COUNT)
    for position in range(1, 60):
        index.increment_revision()
        scheduler.record_changes(no_users, no_users)
        users, _ = scheduler.pop_batch(empty_lists, empty_lists, 0, lambda _: 4)
        ranked_positions[users] = position
        progress.record_batch(position)
        assert progress.scanned_position <= ranked_positions.min()
    assert progress.scanned_position >= 30
