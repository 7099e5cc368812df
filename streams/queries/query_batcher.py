"""On-demand lists. Concurrent requests are ranked as one batch, on a thread unless the batch is cheap."""

import asyncio
from collections.abc import Callable, Iterable
from itertools import compress
from typing import NamedTuple

import numpy as np

from recommender.index.index import Index
from recommender.native.arrays import Array
from recommender.ranking.query import RankingQuery
from recommender.user_ids import normalize_user_id
from streams.common.concurrency import run_in_thread
from streams.messages.schemas import LiveList
from streams.queries.service import Service
from streams.replica.guarded_ranker import LockedRanker
from streams.serialization.list_messages import build_live_lists

_MAX_REQUESTS_PER_BATCH = 64
_MIN_RANKINGS_FOR_THREAD = 4  # Fewer are computed on the event loop, which saves the thread switch.


class ListRequest(NamedTuple):
    """The parameters of an on-demand list."""

    user_id: str | None  # None for an anonymous user
    top: int | None = None  # the list length; by default the `top` setting
    cart: tuple[str, ...] = ()  # item ids
    exclude: tuple[str, ...] = ()  # item ids
    categories: tuple[str, ...] = ()  # If any are given, only their items are listed.

    def is_cacheable(self, default_top: int) -> bool:
        """Return whether the result is a prefix of the user's unfiltered list of `default_top` items."""
        return (self.top or 0) <= default_top and not (self.cart or self.exclude or self.categories)


class QueryBatcher:
    """Queues list requests, and serves them in arrival order, one batch at a time."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._queue: list[tuple[ListRequest, asyncio.Future[LiveList]]] = []
        self._task: asyncio.Task[None] | None = None

    def submit_request(self, request: ListRequest) -> asyncio.Future[LiveList]:
        """Queue `request`, and return a future for its list. An exception fails the request's whole batch."""
        if request.user_id and (user_id := normalize_user_id(request.user_id)) != request.user_id:
            request = request._replace(user_id=user_id)
        future: asyncio.Future[LiveList] = asyncio.get_running_loop().create_future()
        self._queue.append((request, future))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain_queue())
        return future

    async def _drain_queue(self) -> None:
        while self._queue:
            batch = self._queue[:_MAX_REQUESTS_PER_BATCH]
            self._queue = self._queue[_MAX_REQUESTS_PER_BATCH:]
            try:
                live_lists = await self._serve_batch([request for request, _ in batch])
                for (_, future), live_list in zip(batch, live_lists, strict=True):
                    if not future.done():  # The caller may have cancelled it.
                        future.set_result(live_list)
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)

    async def _serve_batch(self, requests: list[ListRequest]) -> list[LiveList]:
        replica = await self._service.get_current_replica()
        replica.guarded_ranker.record_query()
        async with replica.guarded_ranker.lock() as locked:
            users = replica.index.users.get_indexes([request.user_id or "" for request in requests])
            is_cacheable = np.array(
                [request.is_cacheable(replica.index.settings.top) for request in requests]
            )
            cache_miss_count = len(locked.cache.select_stale_users(users[is_cacheable]))
            if cache_miss_count + (~is_cacheable).sum() < _MIN_RANKINGS_FOR_THREAD:
                return _compute_lists(locked, requests, users, is_cacheable)
            return await run_in_thread(_compute_lists, locked, requests, users, is_cacheable)


def _compute_lists(
    locked: LockedRanker, requests: list[ListRequest], users: Array, is_cacheable: Array
) -> list[LiveList]:
    """Return the list for each of `requests`."""
    index = locked.index
    cacheable_user_ids = [request.user_id for request in compress(requests, is_cacheable)]
    cached_rankings = locked.cache.get_rankings(users[is_cacheable])
    cached_lists = iter(build_live_lists(index, cacheable_user_ids, cached_rankings))
    live_lists = []
    for request, user, uses_cache in zip(requests, users.tolist(), is_cacheable.tolist(), strict=True):
        if uses_cache:
            live_list = next(cached_lists)
        else:
            ranking = locked.ranker.rank_query(user, build_ranking_query(index, request))
            live_list = build_live_lists(index, [request.user_id], ranking)[0]
        if request.top:
            del live_list.items[request.top :]  # A shorter list is a prefix of the default one.
        live_lists.append(live_list)
    return live_lists


def build_ranking_query(index: Index, request: ListRequest) -> RankingQuery:
    """Resolve the item ids and categories of `request` to item indexes. Unknown item ids are ignored."""
    excluded_item_ids = _split_filter_values(request.exclude, lambda name: name in index.items)
    categories = _split_filter_values(request.categories, lambda name: name in index.categories)
    return RankingQuery(
        top=max(request.top or 0, index.settings.top),
        cart=index.items.get_known_indexes(request.cart),
        excluded=index.items.get_known_indexes(excluded_item_ids),
        allowed=index.categories.get_items(categories) if categories else None,
    )


def _split_filter_values(values: Iterable[str], is_known: Callable[[str], bool]) -> list[str]:
    """Split each of `values` at its commas, unless `is_known` accepts the whole value."""
    names = []
    for value in values:
        if is_known(value):
            names.append(value)
        else:
            names.extend(value.split(","))
    return names
