"""A cache of each user's last ranking, which is valid until the index's revision changes."""

import numpy as np

from recommender.index.index import Index
from recommender.native.arrays import Array, ensure_capacity
from recommender.ranking.protocol import Ranker
from recommender.ranking.result import Ranking
from recommender.structures.vocabulary import UNKNOWN

_ROW_OFFSET = 1  # A user's row is their index plus this, so that UNKNOWN (-1) has row 0.
_FIRST_CACHED_COLUMN = 2  # The earlier columns of a Ranking, the neighbours and similarities, are omitted.


class RankingCache:
    """Rankings by user index, without neighbours. Callers must hold the replica's `index_lock`."""

    def __init__(self, index: Index, ranker: Ranker) -> None:
        self._index = index
        self._ranker = ranker
        self._revisions: Array = np.zeros(0, np.int64)  # by row: the index revision of the cached ranking
        self._rankings = Ranking.allocate(0, 0, index.settings.top)

    @property
    def nbytes(self) -> int:
        """The size of the cache's arrays."""
        return sum(column.nbytes for column in (self._revisions, *self._rankings))

    def store_rankings(self, users: Array, ranking: Ranking) -> None:
        """Cache `ranking`, which has one row for each of `users` and is of the index's current revision."""
        self._ensure_capacity()
        rows = users + _ROW_OFFSET
        self._revisions[rows] = self._index.revision
        for column in range(_FIRST_CACHED_COLUMN, len(ranking)):
            self._rankings[column][rows] = ranking[column]

    def select_stale_users(self, users: Array) -> Array:
        """Return those of `users` who have no cached ranking of the index's current revision."""
        self._ensure_capacity()
        stale_users: Array = users[self._revisions[users + _ROW_OFFSET] != self._index.revision]
        return stale_users

    def get_rankings(self, users: Array) -> Ranking:
        """Return a row for each of `users`, after ranking and caching the stale ones."""
        stale_users = np.unique(self.select_stale_users(users))
        if len(stale_users):
            self.store_rankings(stale_users, self._ranker.rank(stale_users))
        return self._rankings.select_rows(users + _ROW_OFFSET)

    def _ensure_capacity(self) -> None:
        row_count = len(self._index.users) + _ROW_OFFSET
        if len(self._revisions) < row_count:
            self._revisions = ensure_capacity(self._revisions, row_count, UNKNOWN)
            columns = [ensure_capacity(column, len(self._revisions)) for column in self._rankings]
            self._rankings = Ranking(*columns)
