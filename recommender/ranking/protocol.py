"""The interface that every ranker implements."""

from typing import Protocol

from recommender.native.arrays import Array
from recommender.ranking.query import RankingQuery
from recommender.ranking.result import Ranking


class Ranker(Protocol):
    """Computes lists from an `Index`. Calls share scratch buffers, so the caller must serialize them."""

    def rank(self, users: Array) -> Ranking:
        """Return one row for each index in `users`. UNKNOWN is ranked as a user without purchases."""

    def rank_query(self, user: int, query: RankingQuery, /) -> Ranking:
        """Return one row for `user`, with the list length, cart and item filters of `query`."""

    def apply_index_changes(self) -> None:
        """Consume the index's pending changes, which otherwise accumulate until the next ranking call."""

    def delete_user(self, user: int) -> None:
        """Erase all data derived from the id of `user`, whom the index has deleted."""

    def train(self, limit: int = ..., max_backlog: int = ...) -> int:
        """Train on up to `limit` of the `max_backlog` most recently queued baskets. Return their count."""

    def has_training_examples(self) -> bool:
        """Return True if baskets are queued for `train`."""

    def discard_training_examples(self) -> None:
        """Drop the queued baskets without training on them."""

    def dump_weights(self) -> bytes:
        """Serialize the learned weights. The result is empty for a ranker that does not learn."""

    def load_weights(self, weights: bytes) -> None:
        """Replace the learned weights with `weights`, a result of `dump_weights`."""
