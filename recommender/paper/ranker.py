"""The `paper`, `pure` and `trending` rankers.

A batch of users takes two kernel calls: `find_neighbours`, then `_build_lists`.
"""

import numpy as np

from recommender.index.index import Index
from recommender.index.index_arrays import ROW_ENTRY, IndexArrays
from recommender.native.arrays import Array, ensure_capacity
from recommender.native.intrinsics import prefetch
from recommender.native.jit import int64, jit_inline, unchecked_kernel
from recommender.paper.batch_cache import BatchCache
from recommender.paper.batch_plan import BatchPlan, get_user_row
from recommender.paper.dot_products import DotProductBuffers
from recommender.paper.exact_top_k import select_top_k
from recommender.paper.id_sort_keys import IdSortKeys, update_sort_keys
from recommender.paper.neighbours import NeighbourSearchBuffers, find_neighbours
from recommender.paper.scoring import ScoringBuffers, score_items
from recommender.ranking.list_builder import ListBuilder, set_returned_item_exclusions
from recommender.ranking.query import RankingQuery
from recommender.ranking.result import Ranking, copy_top_k
from recommender.ranking.trending import TrendingCache, pad_with_trending
from recommender.reasons import TRENDING
from recommender.structures.ragged_array import get_entries
from recommender.structures.top_k import TopK
from recommender.structures.vocabulary import UNKNOWN

_EMPTY_ROW = np.zeros(0, ROW_ENTRY)
_BUFFER_GROWTH_FACTOR = 1.25


class PaperRanker:
    """A `Ranker` that computes exact user kNN.

    Scratch buffers persist between calls, so a call's cost depends on its users and not on the index size.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        index.disable_sale_changes()
        self._user_count = 0
        self._item_count = 0
        self._list_builder = ListBuilder.allocate(index.settings.top, index.items.id_strings)
        self._trending_cache = TrendingCache.allocate(index.settings.top)
        self._user_sort_keys = IdSortKeys.allocate(index.users.id_strings)
        self._item_sort_keys = IdSortKeys.allocate(index.items.id_strings)
        self._allocate_user_buffers()
        self._allocate_item_buffers()

    def rank(self, users: Array) -> Ranking:
        """Return one row for each index in `users`. UNKNOWN is ranked as a user without purchases."""
        self.apply_index_changes()
        return self._rank_batch(
            users, _EMPTY_ROW, self._list_builder, self._scoring_buffers, self._trending_cache
        )

    def rank_query(self, user: int, query: RankingQuery) -> Ranking:
        """Return one row for `user`, with the list length, cart and item filters of `query`."""
        self.apply_index_changes()
        builder = self._list_builder
        scoring_buffers = self._scoring_buffers
        trending_cache = self._trending_cache
        if query.top != self._index.settings.top:
            builder = builder._replace(top_items=TopK.allocate(query.top))
            scoring_buffers = scoring_buffers.with_top(query.top)
            trending_cache = TrendingCache.allocate(query.top)
        with query.apply_exclusions(builder.exclusion_mask):
            history_override = self._build_history_override(user, query.cart)
            return self._rank_batch(
                np.array([user]), history_override, builder, scoring_buffers, trending_cache
            )

    def apply_index_changes(self) -> None:
        """Resize the sort keys and scratch buffers for the users and items that the index has gained."""
        users = self._index.users
        items = self._index.items
        if self._user_count != len(users):
            self._user_count = len(users)
            self._user_sort_keys = self._user_sort_keys.with_ids(users.id_strings, len(users))
            if len(self._search_buffers.dot_products) < len(users):
                self._allocate_user_buffers()
        if self._item_count != len(items):
            self._item_count = len(items)
            self._item_sort_keys = self._item_sort_keys.with_ids(items.id_strings, len(items))
            exclusion_mask = ensure_capacity(self._list_builder.exclusion_mask, len(items))
            self._list_builder = ListBuilder(items.id_strings, self._list_builder.top_items, exclusion_mask)
            if len(self._scoring_buffers.votes) < len(items):
                self._allocate_item_buffers()

    def delete_user(self, user: int) -> None:
        """Erase the sort key of `user`, which contains bytes of the user's id."""
        self._user_sort_keys.delete_key(user)

    def _rank_batch(
        self,
        users: Array,
        history_override: Array,
        builder: ListBuilder,
        scoring_buffers: ScoringBuffers,
        trending_cache: TrendingCache,
    ) -> Ranking:
        settings = self._index.settings
        arrays = self._index.arrays
        uses_neighbours = settings.ranker != "trending"
        plan = BatchPlan.build(arrays, users, history_override)
        posting_count = plan.posting_count if uses_neighbours else 0
        cache = BatchCache.allocate(arrays, self._user_count, self._item_count, len(users), posting_count)
        ranking = Ranking.allocate(len(users), settings.neighbours, len(builder.top_items.indexes))
        # Separate passes over the users let each kernel keep its own arrays in the CPU cache.
        if uses_neighbours:
            find_neighbours(
                arrays,
                cache,
                self._search_buffers,
                self._product_buffers,
                self._user_sort_keys,
                plan,
                ranking.neighbours,
                ranking.similarities,
            )
        _build_lists(
            arrays,
            cache,
            builder,
            scoring_buffers,
            trending_cache,
            self._item_sort_keys,
            plan,
            settings.repeats,
            self._index.stream_time,
            ranking,
        )
        return ranking

    def _build_history_override(self, user: int, cart: Array) -> Array:
        """Return the row of `user` with the `cart` items as just bought, or no entries for an empty cart."""
        arrays = self._index.arrays
        cart_entries = np.zeros(len(cart), ROW_ENTRY)
        cart_entries["item"] = cart
        cart_entries["group"] = len(arrays.time_groups.purchase_boundaries)  # the most recent group
        entries = cart_entries
        if user != UNKNOWN and len(cart):
            row = arrays.rows.get_list(user)
            entries = np.concatenate([row[~np.isin(row["item"], cart)], cart_entries])
        return entries[np.argsort(entries["item"])]  # Exact dot products merge rows in item order.

    def _allocate_user_buffers(self) -> None:
        settings = self._index.settings
        capacity = int(self._user_count * _BUFFER_GROWTH_FACTOR)
        is_pearson = settings.similarity == "pearson"
        self._search_buffers = NeighbourSearchBuffers.allocate(is_pearson, settings.neighbours, capacity)

    def _allocate_item_buffers(self) -> None:
        capacity = int(self._item_count * _BUFFER_GROWTH_FACTOR)
        rating_table = self._index.time_groups.rating_table
        self._product_buffers = DotProductBuffers.allocate(rating_table, capacity)
        self._scoring_buffers = ScoringBuffers.allocate(self._index.settings.top, capacity)


@unchecked_kernel
def _build_lists(
    arrays: IndexArrays,
    cache: BatchCache,
    builder: ListBuilder,
    scoring_buffers: ScoringBuffers,
    trending_cache: TrendingCache,
    item_sort_keys: IdSortKeys,
    plan: BatchPlan,
    repeats: bool,
    stream_time: int,
    ranking: Ranking,
) -> None:
    """Fill the items, scores and reasons of `ranking` from its neighbours, and pad with trending items."""
    update_sort_keys(item_sort_keys)
    for batch_index in range(len(plan.users)):
        next_neighbours = ranking.neighbours[min(batch_index + 1, len(plan.users) - 1)]
        _prefetch_users(arrays.rows.spans, arrays.rating_sums, next_neighbours)
        row = get_user_row(arrays.rows, plan.users[batch_index], plan.history_override)
        neighbours = ranking.neighbours[batch_index]
        neighbour_count = 0
        while neighbour_count < len(neighbours) and neighbours[neighbour_count] != UNKNOWN:
            prefetch(get_entries(arrays.rows, int64(neighbours[neighbour_count])), 0)
            neighbour_count += 1

        excluded_entries = row[:0] if repeats else row
        set_returned_item_exclusions(builder, arrays.interactions, plan.users[batch_index], np.True_)
        scored_size = int64(0)
        if neighbour_count:
            candidate_count = score_items(
                arrays,
                cache,
                builder,
                scoring_buffers,
                neighbours[:neighbour_count],
                ranking.similarities[batch_index],
                excluded_entries,
            )
            scored_size = select_top_k(
                builder.top_items, scoring_buffers.exact_buffers, candidate_count, item_sort_keys
            )

        size = scored_size
        if scored_size < len(builder.top_items.indexes):
            _set_exclusions(builder, excluded_entries, scored_size, np.True_)
            size = pad_with_trending(arrays, builder, trending_cache, scored_size, stream_time)
            _set_exclusions(builder, excluded_entries, scored_size, np.False_)
        set_returned_item_exclusions(builder, arrays.interactions, plan.users[batch_index], np.False_)
        copy_top_k(builder.top_items, size, ranking.items[batch_index], ranking.scores[batch_index])
        for rank in range(scored_size, size):
            ranking.reasons[batch_index, rank] = TRENDING


@jit_inline
def _prefetch_users(row_spans: Array, rating_sums: Array, users: Array) -> None:
    for position in range(len(users)):
        prefetch(row_spans, users[position])
        prefetch(rating_sums, users[position])


@jit_inline
def _set_exclusions(builder: ListBuilder, entries: Array, list_size: int, is_excluded: np.bool_) -> None:
    """Set the exclusion mask to `is_excluded` for the items in `entries` and the first `list_size` listed."""
    for position in range(len(entries)):
        builder.exclusion_mask[entries[position].item] = is_excluded
    for rank in range(list_size):
        builder.exclusion_mask[builder.top_items.indexes[rank]] = is_excluded
