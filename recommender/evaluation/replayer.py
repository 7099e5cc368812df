"""Incremental replay of a history into an index and a ranker."""

from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from recommender.api.factory import create_ranker
from recommender.evaluation.history import History
from recommender.events import Events
from recommender.index.index import Index
from recommender.native.arrays import Array
from recommender.ranking.protocol import Trainable
from recommender.ranking.result import Ranking
from recommender.settings import Settings


class Replayer:
    """An engine with `settings` that applies `history` up to increasing times."""

    def __init__(self, history: History, settings: Settings) -> None:
        self._history = history
        self._interaction_times = np.ascontiguousarray(history.interactions["time"])
        self._applied_interaction_count = 0
        self._applied_launch_count = 0
        self.index = Index(settings)
        # Registering all ids first gives them the same indexes as in `history`. That leaks nothing: an id
        # without events appears in no list and in no mean.
        self.index.apply_events(
            Events(history.user_ids, history.item_ids, item_changes=history.initial_item_changes)
        )
        self._ranker = create_ranker(self.index)

    def replay_until(self, time: int) -> None:
        """Apply and train on all events strictly before `time`, in Unix milliseconds."""
        interaction_end = int(np.searchsorted(self._interaction_times, time))
        if interaction_end > self._applied_interaction_count:
            interactions = self._history.interactions[self._applied_interaction_count : interaction_end]
            self._applied_interaction_count = interaction_end
            self.index.add_interactions(interactions, interactions["user"], interactions["item"])

        launches = self._history.launches
        launch_start = self._applied_launch_count
        launch_end = bisect_left(launches, time, launch_start, key=lambda launch: launch.time)
        self.index.apply_events(Events(item_changes=launches[launch_start:launch_end]), time - 1)
        self._applied_launch_count = launch_end
        if isinstance(self._ranker, Trainable):
            self._ranker.train()

    def rank(self, users: Array) -> Ranking:
        """Rank the user indexes in `users` from the events replayed so far."""
        return self._ranker.rank(users)

    def filter_recommendable_items(self, user: int, items: Array) -> Array:
        """Return `items` without those that `user` owns, or unchanged if the settings allow repeats."""
        if self.index.settings.repeats:
            return items
        return np.setdiff1d(items, self.index.get_owned_items(user))


def group_indexes_by_key(keys: Array) -> Iterator[tuple[int, Array]]:
    """Yield each distinct value of `keys`, in ascending order, with the indexes at which it occurs."""
    order = np.argsort(keys, kind="stable")
    distinct_keys, starts = np.unique(keys[order], return_index=True)
    # Not strict: np.split returns one empty group for empty `keys`.
    return zip(distinct_keys.tolist(), np.split(order, starts[1:]), strict=False)
