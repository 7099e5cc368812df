"""The paper's protocol: train on the first 80%, then score one list for each user who is in both periods."""

import numpy as np

from recommender.evaluation.errors import TooLittleDataError
from recommender.evaluation.history import History
from recommender.evaluation.metrics import Accuracy, compute_accuracy
from recommender.evaluation.replayer import Replayer, group_indexes_by_key
from recommender.native.arrays import Array
from recommender.ranking.result import TRENDING
from recommender.settings import Settings
from recommender.structures.vocabulary import UNKNOWN


class SplitEvaluator:
    """Evaluates rankers against all purchases of returning users in the test period of a history.

    `users` and `relevant_items` have one entry for each test user.
    """

    def __init__(self, history: History, base_settings: Settings, max_users: int | None = None) -> None:
        """Sample up to `max_users` test users. `base_settings.repeats` decides if owned items count."""
        self._history = history
        self._test_start = history.test_start
        purchases = history.purchases
        is_in_test_period = purchases["time"] >= self._test_start
        test_purchases = purchases[is_in_test_period]
        returning_users = np.intersect1d(test_purchases["user"], purchases["user"][~is_in_test_period])
        if max_users and len(returning_users) > max_users:
            returning_users = np.random.default_rng(0).choice(returning_users, max_users, replace=False)
        test_purchases = test_purchases[np.isin(test_purchases["user"], returning_users)]

        # Only item ownership is needed here, so use the cheapest ranker.
        replayer = self._replay_training_period(base_settings.model_copy(update={"ranker": "trending"}))
        test_users = []
        self.relevant_items: list[Array] = []
        for user, positions in group_indexes_by_key(test_purchases["user"]):
            bought_items = np.unique(test_purchases["item"][positions])
            relevant_items = replayer.filter_recommendable_items(user, bought_items)
            if len(relevant_items):
                self.relevant_items.append(relevant_items)
                test_users.append(user)
        if not test_users:
            raise TooLittleDataError("no user from its first 80% buys something new in its last 20%")
        self.users = np.array(test_users, np.int64)

    def compute_lists(self, settings: Settings) -> Array:
        """Return the list of each test user under `settings`, as a matrix of item indexes."""
        ranking = self._replay_training_period(settings).rank(self.users)
        if settings.ranker in ("paper", "pure"):  # The paper does not pad lists with trending items.
            ranking.items[ranking.reasons == TRENDING] = UNKNOWN
        return ranking.items

    def evaluate(self, settings: Settings) -> Accuracy:
        """Return the accuracy of the lists that `settings` produce."""
        lists = self.compute_lists(settings)
        return compute_accuracy(lists, self.relevant_items, self.users, len(self._history.item_ids))

    def _replay_training_period(self, settings: Settings) -> Replayer:
        replayer = Replayer(self._history, settings)
        replayer.replay_until(self._test_start)
        return replayer
