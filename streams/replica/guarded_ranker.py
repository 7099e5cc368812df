"""Serialized access to a ranker and its index, which threads read while the event loop keeps running."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import NamedTuple

from recommender.api.factory import create_ranker
from recommender.index.index import Index
from recommender.native.arrays import Array
from recommender.ranking.protocol import Ranker, Trainable
from recommender.ranking.result import Ranking
from streams.common.concurrency import run_in_thread
from streams.replica.ranking_cache import RankingCache

_RECENT_QUERY_PERIOD = 1  # seconds


class RankedBatch(NamedTuple):
    """The result of `GuardedRanker.rank_users`."""

    is_ranked: Array  # a mask of the requested users who still have interactions
    ranking: Ranking  # a row for each of those
    cpu_seconds: float


@dataclass(frozen=True)
class LockedRanker:
    """Exclusive access to the index, the ranker and the cache, for the duration of `GuardedRanker.lock`."""

    index: Index
    ranker: Ranker
    cache: RankingCache
    trainable: Trainable | None  # `ranker`, if it learns


class GuardedRanker:
    """Owns the ranker of `index`, and the lock that keeps the index unchanged while a thread uses it.

    Code on the event loop may read the index without the lock, between two awaits. Changing the index or
    calling the ranker needs the lock, and the ranker is reachable in no other way.
    """

    def __init__(self, index: Index) -> None:
        ranker = create_ranker(index)
        trainable = ranker if isinstance(ranker, Trainable) else None
        self._state = LockedRanker(index, ranker, RankingCache(index, ranker), trainable)
        self._lock = asyncio.Lock()
        self._last_query_at = -math.inf
        self._own_weights_position = 0

    @property
    def has_training_examples(self) -> bool:
        """Whether `train` has baskets to learn from."""
        return self._state.trainable is not None and self._state.trainable.has_training_examples()

    @property
    def has_recent_query(self) -> bool:
        """Whether `record_query` was called within the last second."""
        return time.monotonic() < self._last_query_at + _RECENT_QUERY_PERIOD

    @property
    def cache_bytes(self) -> int:
        """The size of the ranking cache."""
        return self._state.cache.nbytes

    @asynccontextmanager
    async def lock(self) -> AsyncIterator[LockedRanker]:
        """Hold the lock for the body of the `async with` statement."""
        async with self._lock:
            yield self._state

    def record_query(self) -> None:
        """Record that an on-demand query is about to wait for the lock."""
        self._last_query_at = time.monotonic()

    def is_newer_than_own_weights(self, position: int) -> bool:
        """Return whether weights at log `position` follow the last ones that `share_weights` appended."""
        return position > self._own_weights_position

    async def rank_users(self, users: Array, *, fill_cache: bool) -> RankedBatch:
        """Rank those of `users` who have interactions, on a thread, so that ingest continues meanwhile.

        The result matches the index until the caller's next await.
        """
        async with self._lock:
            is_ranked = self._state.index.has_interactions(users)
            ranking, cpu_seconds = await run_in_thread(self._rank_and_measure, users[is_ranked], fill_cache)
        return RankedBatch(is_ranked, ranking, cpu_seconds)

    async def apply_index_changes(self) -> None:
        """Have the ranker consume the index's pending changes, on a thread."""
        async with self._lock:
            await run_in_thread(self._state.ranker.apply_index_changes)

    async def train(self, limit: int, max_backlog: int) -> int:
        """Run `Trainable.train` on a thread, and return the number of baskets."""
        if self._state.trainable is None:
            return 0
        async with self._lock:
            return await run_in_thread(self._state.trainable.train, limit, max_backlog)

    async def discard_training_examples(self) -> None:
        """Drop the queued baskets, as a worker does that loads another's weights."""
        if self._state.trainable is not None:
            async with self._lock:
                self._state.trainable.discard_training_examples()

    async def share_weights(self, append_weights: Callable[[bytes], Awaitable[int]]) -> None:
        """Pass the current weights to `append_weights`, which returns their position in the log."""
        if self._state.trainable is not None:
            async with self._lock:  # The replica must not apply that entry before its position is known.
                self._own_weights_position = await append_weights(self._state.trainable.dump_weights())

    def _rank_and_measure(self, users: Array, fill_cache: bool) -> tuple[Ranking, float]:
        started_at = time.thread_time()
        ranking = self._state.ranker.rank(users)
        if fill_cache:
            self._state.cache.store_rankings(users, ranking)
        return ranking, time.thread_time() - started_at
