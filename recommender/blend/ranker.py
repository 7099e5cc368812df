"""`BlendRanker`, which owns the model, the training queue, and the state that it derives from an index."""

import numpy as np

from recommender.blend.active_time import HourlySales, update_quiet_gaps
from recommender.blend.context import CandidateFeatures, FeatureContext
from recommender.blend.inference import InferenceBuffers, rank_users
from recommender.blend.item_blocks import LAUNCH_GROUP_MASK
from recommender.blend.model import Activations, Model
from recommender.blend.neighbours import NeighbourState
from recommender.blend.popularity import PopularityRankings, update_popularity
from recommender.blend.reorders import ReorderFilter
from recommender.blend.serialization import dump_model, load_model
from recommender.blend.signals import MAX_VOTERS, SignalBuffers
from recommender.blend.timelines import Timelines
from recommender.blend.training import SamplingWindow, train_on_baskets
from recommender.blend.training_queue import MAX_QUEUED_BASKETS, TrainingQueue
from recommender.blend.user_activity import update_changed_purchase_counts, update_purchase_counts_before
from recommender.events import DAY
from recommender.index.index import Index
from recommender.index.interactions import make_sort_key
from recommender.native.arrays import Array
from recommender.ranking.list_builder import ListBuilder
from recommender.ranking.query import RankingQuery
from recommender.ranking.result import Ranking
from recommender.ranking.trending import TrendingCache
from recommender.structures.top_k import TopK
from recommender.structures.vocabulary import UNKNOWN

_BASKETS_PER_POPULARITY_UPDATE = 16
_MAX_CLOCK_SKEW = DAY  # Signals ignore purchases further ahead of the stream time, as misdated.


class BlendRanker:
    """The learned `Ranker`. It drains the changes of `index`, so it must be that index's only ranker."""

    def __init__(self, index: Index) -> None:
        settings = index.settings
        assert settings.voters <= MAX_VOTERS, "`voters` must fit the signal buffers"
        assert len(settings.launch_boundaries) <= LAUNCH_GROUP_MASK, "a launch group must fit an item's flags"
        self._index = index
        self._model = Model.from_prior()
        self._sampling_window = SamplingWindow.allocate()
        self._training_queue = TrainingQueue()
        self._reorder_filter = ReorderFilter()
        self._hourly_sales = HourlySales.allocate()
        # The index revision and stream time for which the popularity rankings are valid.
        self._popularity_version: tuple[int, int] | None = None
        popularity = PopularityRankings.allocate(round(settings.new_for * DAY))
        self._context = FeatureContext(
            time_groups=index.arrays.time_groups,
            items=index.arrays.items,
            timelines=Timelines.allocate(),
            popularity=popularity,
            item_state=popularity.blocks.item_state,
            neighbour_state=NeighbourState.allocate(),
            signals=SignalBuffers.allocate(),
            features=CandidateFeatures.allocate(settings.repeats),
            repeats=settings.repeats,
            max_voters=settings.voters,
        )
        self._buffers = InferenceBuffers(
            weights=self._model.averaged_weights,
            activations=Activations.allocate(),
            list_builder=ListBuilder.allocate(settings.top, index.items.id_strings),
            trending=TrendingCache.allocate(settings.top),
            top_neighbours=TopK.allocate(settings.neighbours),
            user_id_strings=index.users.id_strings,
            user_hashes=index.users.hashes,
        )

    def rank(self, users: Array) -> Ranking:
        """Return the lists and neighbours of `users`. UNKNOWN is ranked as a user without purchases.

        It first consumes the sale changes that the index has queued since the previous call.
        """
        self._prepare_ranking()
        empty_timeline = self._context.timelines.by_user.data[:0]
        return self._compute_ranking(users, self._buffers, empty_timeline)

    def rank_query(self, user: int, query: RankingQuery) -> Ranking:
        """Return the list of `user` with the length, exclusions and cart of `query`."""
        self._prepare_ranking()
        buffers = self._buffers
        if query.top != self._index.settings.top:
            buffers = buffers._replace(
                list_builder=buffers.list_builder._replace(top_items=TopK.allocate(query.top)),
                trending=TrendingCache.allocate(query.top),
            )
        with query.apply_exclusions(buffers.list_builder.exclusion_mask):
            timeline = self._build_cart_timeline(user, query.cart)
            return self._compute_ranking(np.array([user]), buffers, timeline)

    def apply_index_changes(self) -> None:
        """Apply the index's pending changes, and queue the new baskets for training."""
        changes = self._drain_index_changes()
        if len(changes):
            self._training_queue.add_changes(changes, self._index.users.hashes)

    def delete_user(self, user: int) -> None:
        """Do nothing: this ranker keeps no copy of the id of `user`."""

    def train(self, limit: int = MAX_QUEUED_BASKETS, max_backlog: int = MAX_QUEUED_BASKETS) -> int:
        """Train on the oldest `limit` of the newest `max_backlog` queued baskets, and return their number."""
        self.apply_index_changes()
        baskets = self._training_queue.pop_baskets(limit, max_backlog, self._index.users.hashes)
        for start in range(0, len(baskets), _BASKETS_PER_POPULARITY_UPDATE):
            batch = baskets[start : start + _BASKETS_PER_POPULARITY_UPDATE]
            time = int(batch["time"][0])
            self._update_popularity(time, time)
            train_on_baskets(
                self._context, self._model, self._buffers.activations, self._sampling_window, batch
            )
        if len(baskets):
            self._index.increment_revision()
        return len(baskets)

    def has_training_examples(self) -> bool:
        """Return True if baskets are queued, or the index has pending sale changes."""
        return bool(self._training_queue) or self._index.sale_change_count > 0

    def discard_training_examples(self) -> None:
        """Apply the index's pending changes, and empty the training queue."""
        self._drain_index_changes()
        self._training_queue.clear()

    def dump_weights(self) -> bytes:
        """Return the serialized weights and optimizer state."""
        return dump_model(self._model)

    def load_weights(self, weights: bytes) -> None:
        """Replace the model by `weights`, a result of `dump_weights`, or raise InvalidWeightsError."""
        load_model(self._model, weights)
        self._index.increment_revision()

    def _prepare_ranking(self) -> None:
        index = self._index
        self.apply_index_changes()
        version = (index.revision, index.stream_time)
        if self._popularity_version != version:
            self._update_popularity(max(index.stream_time, 0) + _MAX_CLOCK_SKEW, index.stream_time)
            self._popularity_version = version

    def _compute_ranking(self, users: Array, buffers: InferenceBuffers, history_override: Array) -> Ranking:
        index = self._index
        list_length = len(buffers.list_builder.top_items.indexes)
        ranking = Ranking.allocate(len(users), index.settings.neighbours, list_length)
        rank_users(
            index.arrays,
            self._context,
            buffers,
            np.ascontiguousarray(users, np.int64),
            history_override,
            index.stream_time,
            ranking,
        )
        return ranking

    def _build_cart_timeline(self, user: int, cart: Array) -> Array:
        """Return the timeline of `user` with `cart` as purchases at `now`; empty if no cart item has sold."""
        user_timelines = self._context.timelines.by_user
        now = self._context.popularity.state["now"][0]
        # Every signal derives from an item's sales, so unsold items are dropped.
        sold_items = cart[self._context.items["first_sale_time"][cart] <= now]
        cart_sales = np.zeros(len(sold_items), user_timelines.data.dtype)
        cart_sales["other_index"] = sold_items
        # Python cannot call the compiled function. Its source function also accepts an array of hashes.
        item_hashes = self._index.items.hashes[sold_items]
        cart_sales["sort_key"] = make_sort_key.py_func(now, item_hashes)  # type: ignore[attr-defined]
        has_history = user != UNKNOWN and len(sold_items) > 0
        history = user_timelines.get_list(user) if has_history else cart_sales[:0]
        timeline: Array = np.concatenate([history, cart_sales])
        return timeline[np.argsort(timeline["sort_key"], kind="stable")]

    def _update_popularity(self, cutoff_time: int, stream_time: int) -> None:
        """Update the popularity rankings and purchase counts to cover the sales before `cutoff_time`."""
        context = self._context
        self._popularity_version = None
        update_popularity(
            context.time_groups,
            context.items,
            context.timelines,
            context.popularity,
            self._index.items.id_strings,
            cutoff_time,
            stream_time,
        )
        update_purchase_counts_before(
            context.neighbour_state, context.timelines, context.popularity.blocks, cutoff_time
        )

    def _drain_index_changes(self) -> Array:
        """Apply the index's pending changes, rebind reallocated arrays, and return the sale changes."""
        index = self._index
        context = self._context
        item_count = len(index.items)
        changes = index.drain_sale_changes()
        timelines = Timelines(
            by_user=index.arrays.interactions.sales,
            by_item=context.timelines.by_item.ensure_list_count(item_count),
            reorders=context.timelines.reorders.ensure_list_count(item_count),
        )
        popularity = context.popularity.ensure_item_capacity(item_count)
        neighbour_state = context.neighbour_state.ensure_user_capacity(len(index.users))
        if len(changes):
            timelines = self._reorder_filter.apply_changes(timelines, changes, index.users)
            update_quiet_gaps(self._hourly_sales, changes, popularity.state["skipped_hours"][0])
            update_changed_purchase_counts(neighbour_state, timelines, changes)
            popularity.blocks.mark_dirty(changes["item"])
        if index.changed_items:
            popularity.blocks.mark_dirty(np.fromiter(index.changed_items, np.int64))
            index.changed_items.clear()
        item_state = popularity.blocks.item_state
        self._context = context._replace(
            items=index.arrays.items,
            timelines=timelines,
            popularity=popularity,
            item_state=item_state,
            neighbour_state=neighbour_state,
            features=context.features.ensure_item_capacity(item_count if context.repeats else 0),
        )
        self._buffers = self._buffers._replace(
            list_builder=self._buffers.list_builder._replace(
                id_strings=index.items.id_strings, exclusion_mask=item_state["is_excluded"]
            ),
            user_id_strings=index.users.id_strings,
            user_hashes=index.users.hashes,
        )
        return changes
