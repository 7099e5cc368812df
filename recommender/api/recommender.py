"""The public Python API: a thread-safe wrapper of one index and its ranker."""

import threading
import time
from typing import TYPE_CHECKING

from recommender.api.factory import create_ranker
from recommender.api.recommendation import (
    Recommendation,
    RecommendationArrays,
    build_recommendation_arrays,
    build_recommendations,
)
from recommender.api.validation import Column, check_lengths, convert_ids, convert_timestamps
from recommender.events import DAY, MIN_TIME, MIN_VALID_TIME, SECOND, Events, ItemChange
from recommender.index.index import Index
from recommender.native.arrays import Array
from recommender.ranking.result import to_unpadded_lists
from recommender.settings import Settings

if TYPE_CHECKING:
    from recommender.index.rating_matrix import RatingMatrix


class Recommender:
    """A recommender that updates as events arrive.

    Times are Unix seconds. Ids are strings or integers, and are returned as strings.

    >>> engine = Recommender(Settings(ranker="paper"))
    >>> engine.add_purchases(["ann", "bob", "bob"], ["mug", "mug", "tea"], [1_700_000_000] * 3)
    >>> engine.recommend(["ann"])[0].item_ids
    ['tea']
    """

    def __init__(self, settings: Settings | None = None) -> None:
        if not isinstance(settings, Settings | None):
            raise TypeError(f"settings must be a Settings, not {type(settings).__name__}")
        self._index = Index(settings or Settings())
        self._ranker = create_ranker(self._index)
        self._newest_purchase_time = MIN_TIME
        self._lock = threading.Lock()  # Kernels release the GIL, and share their scratch buffers.

    def add_launches(self, item_ids: Column, timestamps: Column) -> None:
        """Record that `item_ids` launch at `timestamps`. Of two launch times for one item, the later wins."""
        item_ids = convert_ids("item_ids", item_ids)
        times = convert_timestamps("timestamps", timestamps).tolist()
        check_lengths(item_ids=item_ids, timestamps=times)
        changes = [
            ItemChange(item_id, 0, {"launched_at": launch_time})
            for item_id, launch_time in zip(item_ids, times, strict=True)
        ]
        with self._lock:
            self._index.apply_events(Events(item_changes=changes))

    def add_purchases(self, user_ids: Column, item_ids: Column, timestamps: Column) -> None:
        """Record one purchase for each position of `user_ids`, `item_ids` and `timestamps`, and train.

        Purchases may arrive in any order and any number of calls. A repeated (user, item, time) is ignored.
        """
        user_ids = convert_ids("user_ids", user_ids)
        item_ids = convert_ids("item_ids", item_ids)
        times = convert_timestamps("timestamps", timestamps)
        check_lengths(user_ids=user_ids, item_ids=item_ids, timestamps=times)
        # A timestamp far in the future must not advance the clock, which would age every other purchase.
        is_plausible = times <= time.time() * SECOND + DAY
        with self._lock:
            newest_time = int(times.max(initial=self._newest_purchase_time, where=is_plausible))
            # Times before 1990 are valid if all times are, as in a test whose clock starts at 0.
            if newest_time >= MIN_VALID_TIME > times.min(initial=MIN_VALID_TIME):
                raise ValueError(f"timestamps has {times.min() / SECOND:g}, which is before 1990")
            self._newest_purchase_time = newest_time
            self._index.apply_events(Events.from_lines(user_ids, item_ids, times))
            self._ranker.train()

    def recommend(self, user_ids: Column, at: float | None = None) -> list[Recommendation]:
        """Advance the clock to `at` (default: the newest purchase), and return a list for each user."""
        return build_recommendations(self.recommend_arrays(user_ids, at))

    def recommend_arrays(self, user_ids: Column, at: float | None = None) -> RecommendationArrays:
        """Return the lists of `recommend` as padded NumPy arrays, which is faster for many `user_ids`."""
        user_ids = convert_ids("user_ids", user_ids)
        index = self._index
        with self._lock:
            self._advance_clock(at)
            ranking = self._ranker.rank(index.users.get_indexes(user_ids))
            as_of = None if index.stream_time == MIN_TIME else index.stream_time / SECOND
        return build_recommendation_arrays(user_ids, ranking, index.items.ids, as_of)

    def ratings(self, user_id: str | int) -> dict[str, float]:
        """Return the ratings of `user_id` at the current clock, by item id."""
        with self._lock:
            users = self._look_up_user(user_id)
            items, ratings, _ = self._index.get_rows(users[users >= 0])
            return dict(sorted(zip(self._index.items.ids[items], ratings.tolist(), strict=True)))

    def norm(self, user_id: str | int) -> float:
        """Return the Euclidean norm of the ratings of `user_id` at the current clock."""
        with self._lock:
            users = self._look_up_user(user_id)
            return float(self._index.compute_norms(users[users >= 0]).sum())

    def neighbours(self, user_id: str | int) -> dict[str, float]:
        """Return the similarities of the neighbours of `user_id` at the current clock, nearest first."""
        with self._lock:
            ranking = self._ranker.rank(self._look_up_user(user_id))
            padded_ids = self._index.users.ids[ranking.neighbours]
        neighbour_ids, similarities = to_unpadded_lists(ranking.neighbours, padded_ids, ranking.similarities)
        return dict(zip(neighbour_ids[0], similarities[0], strict=True))

    def get_rating_matrix(self, at: float | None = None) -> RatingMatrix:
        """Advance the clock as `recommend` does, and return every rating with the row and column ids."""
        from recommender.index.rating_matrix import build_rating_matrix  # scipy.sparse takes 0.1 s to import.

        with self._lock:
            self._advance_clock(at)
            return build_rating_matrix(self._index)

    def _look_up_user(self, user_id: str | int) -> Array:
        """Return a one-element array with the index of `user_id`, or UNKNOWN."""
        return self._index.users.get_indexes(convert_ids("user_id", [user_id]))

    def _advance_clock(self, at: float | None) -> None:
        target_time = self._newest_purchase_time if at is None else int(convert_timestamps("at", [at])[0])
        if target_time > self._index.stream_time:
            self._index.set_stream_time(target_time)
