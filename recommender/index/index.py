"""The incremental index, which keeps ratings and norms current as events arrive and stream time moves."""

from collections.abc import Sequence
from itertools import repeat

import numpy as np
from msgspec import Raw

from recommender.events import INTERACTION_LINE, MIN_TIME, Erasure, Events, ItemChange
from recommender.index.availability import AvailabilityHistory
from recommender.index.catalogue import Catalogue
from recommender.index.categories import Categories
from recommender.index.index_arrays import SALE_CHANGE, IndexArrays
from recommender.index.item_statistics import fill_decayed_sales
from recommender.index.merge import NewInteractions, find_expired_users, merge_interactions
from recommender.index.ratings import set_keys_due_now, update_due_ratings
from recommender.index.time_groups import TimeGroups
from recommender.index.trend_time import update_latest_buyers
from recommender.native.arrays import Array, ensure_capacity
from recommender.settings import RATING_DECIMALS, Settings
from recommender.structures.vocabulary import CachedVocabulary, CompactVocabulary

_NO_INDEXES = np.zeros(0, np.uint32)
_NO_INTERACTIONS = NewInteractions(np.zeros(0, INTERACTION_LINE), _NO_INDEXES, _NO_INDEXES)


class Index:
    """All users' interactions, the catalogue, and the rating rows derived from them.

    An update has two steps: adding events changes the interactions, and `set_stream_time` then updates the
    rows. Nothing may be ranked or saved between the two. `user` and `item` are indexes into the vocabularies
    `users` and `items`, and times are Unix milliseconds.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.users = CompactVocabulary()
        self.items = CachedVocabulary()
        self.catalogue = Catalogue()
        self.availability = AvailabilityHistory(self.catalogue)
        self.categories = Categories()
        self.titles: Array = np.empty(1, object)  # by item, with a trailing None for UNKNOWN
        self.attributes: Array = np.empty(1, object)  # likewise, as raw JSON
        time_groups = TimeGroups.from_settings(settings)
        # For the engine's kernels only; other code uses the query methods. Replaced when an array grows.
        self.arrays = IndexArrays.empty(time_groups)
        # The ratings by launch group and purchase group.
        self.rating_table: Array = (time_groups.rating_table * time_groups.rating_unit).round(RATING_DECIMALS)
        self.time_groups = time_groups
        self.changed_items: set[int] = set()  # items with catalogue changes, until a ranker clears the set
        self.stream_time = MIN_TIME
        self.erasure_times: dict[int, int] = {}  # by user, for erased users only
        self._retention_cutoff = MIN_TIME
        self._sale_changes = bytearray()  # SALE_CHANGE records. A bytearray grows in place during bulk loads.
        self._keeps_sale_changes = True
        self._rated_change_bytes = 0  # the prefix of `_sale_changes` that the rows already reflect

    @property
    def revision(self) -> int:
        """A counter that increases with every change that could alter a list."""
        return int(self.arrays.counters["revision"][0])

    @property
    def sale_change_count(self) -> int:
        """The count of records that `drain_sale_changes` would return."""
        return self._rated_change_bytes // SALE_CHANGE.itemsize

    def apply_events(self, events: Events, stream_time: int | None = None) -> Array:
        """Add `events`, and update the rows as of `stream_time`, by default the current one.

        Return the users that `events` names.
        """
        users = self.add_events(events)
        self.set_stream_time(self.stream_time if stream_time is None else stream_time)
        return users

    def add_events(self, events: Events) -> Array:
        """Add `events` without updating the rows, and return the users that it names."""
        users = self.add_users(events.user_ids)
        items = self.add_items(events.item_ids)
        lines = events.lines
        touched_users = users
        if events.erasures:  # These come first, so that an erased line of this batch never becomes a sale.
            touched_users = np.union1d(users, self._apply_erasures(events.erasures))
        if len(lines):
            self.add_interactions(lines, users[lines["user"]], items[lines["item"]])
        if events.item_changes:
            self._apply_item_changes(events.item_changes)
        return touched_users

    def add_interactions(self, lines: Array, users: Array, items: Array) -> None:
        """Add the INTERACTION_LINE `lines` of the parallel `users` and `items`, without updating the rows."""
        # One array type, writable and contiguous, keeps the kernel from being compiled again.
        lines = np.require(lines, requirements=["C", "W"])
        self._merge_users(
            NewInteractions(lines, users.astype(np.uint32), items.astype(np.uint32)), _NO_INDEXES
        )

    def expire_interactions(self, retention_cutoff: int) -> Array:
        """Delete interactions at or before `retention_cutoff`, now and on arrival, without updating the rows.

        Return the users who lose interactions.
        """
        has_advanced = retention_cutoff > self._retention_cutoff
        self._retention_cutoff = retention_cutoff
        if not has_advanced:
            return np.zeros(0, np.int64)
        user_buffer = np.empty(len(self.users), np.int64)
        user_count = find_expired_users(
            self.arrays.interactions, self.arrays.oldest_times, retention_cutoff, user_buffer
        )
        expired_users = user_buffer[:user_count].copy()
        self._merge_users(_NO_INTERACTIONS, expired_users)
        return expired_users

    def set_stream_time(self, stream_time: int) -> None:
        """Update the rows, norms and item statistics as of `stream_time`, which may move backwards."""
        if stream_time < self.stream_time:  # Timers cover only future boundaries, so re-rate everything.
            set_keys_due_now(self.arrays.user_timers, np.arange(len(self.users)))
            set_keys_due_now(self.arrays.item_timers, np.arange(len(self.items)))
        self.stream_time = stream_time
        if len(self._sale_changes) > self._rated_change_bytes:
            self._prepare_new_sale_changes()
            if not self._keeps_sale_changes:
                self._sale_changes = bytearray()
            self._rated_change_bytes = len(self._sale_changes)
        update_due_ratings(self.arrays, stream_time)

    def add_users(self, user_ids: Sequence[str]) -> Array:
        """Return the index of each of `user_ids`, adding those that are new."""
        users = self.users.add(user_ids)
        self.arrays = self.arrays.ensure_user_count(len(self.users))
        return users

    def add_items(self, item_ids: Sequence[str]) -> Array:
        """Return the index of each of `item_ids`, adding those that are new."""
        items = self.items.add(item_ids)
        self.arrays = self.arrays.ensure_item_count(len(self.items))
        if self.arrays.interactions.item_ids is not self.items.id_strings:
            interactions = self.arrays.interactions._replace(item_ids=self.items.id_strings)
            self.arrays = self.arrays._replace(interactions=interactions)
        self.titles = ensure_capacity(self.titles, len(self.items) + 1, None)
        self.attributes = ensure_capacity(self.attributes, len(self.items) + 1, None)
        self.availability.ensure_item_count(len(self.items))
        return items

    def drain_changed_rows(self) -> Array:
        """Return the users whose rows changed since the previous call."""
        user_count = self.arrays.counters["changed_row_count"][0]
        users = self.arrays.changed_rows[:user_count].astype(np.int64)
        self.arrays.users["row_changed"][users] = False
        self.arrays.counters["changed_row_count"] = 0
        return users

    def drain_sale_changes(self) -> Array:
        """Return the SALE_CHANGE records from the previous call up to the latest `set_stream_time`."""
        changes = np.frombuffer(self._sale_changes, SALE_CHANGE, self.sale_change_count)
        self._sale_changes = self._sale_changes[self._rated_change_bytes :]
        self._rated_change_bytes = 0
        return changes

    def disable_sale_changes(self) -> None:
        """Stop keeping SALE_CHANGE records. A ranker that never drains them must call this."""
        self._keeps_sale_changes = False
        self.drain_sale_changes()

    def increment_revision(self) -> None:
        """Record a change that could alter a list."""
        self.arrays.counters["revision"] += 1

    def has_interactions(self, users: Array | slice) -> Array:
        """Return a mask of the `users` who have at least one purchase or refund."""
        return self.count_interactions(users) > 0

    def count_interactions(self, users: Array | slice) -> Array:
        """Return the number of interactions, of all types, of each of `users`."""
        return self.arrays.interactions.get_lengths(users)

    def get_interactions(self, users: Array) -> tuple[Array, Array]:
        """Return the concatenated INTERACTION_LINE records of `users`, and each user's count."""
        return self.arrays.interactions.gather(users)

    def get_owned_items(self, user: int) -> Array:
        """Return the items that `user` has bought and not returned, in ascending order."""
        return self.arrays.rows.get_list(user)["item"]

    def has_returned_item(self, user: int, item: int) -> bool:
        """Return whether `user` has returned `item` and not bought it since."""
        interactions = self.arrays.interactions
        return interactions.has_records and item in interactions.returned_items.get_list(user)

    def get_owned_item_groups(self, user: int) -> tuple[Array, Array]:
        """Return the launch group and the purchase group of each of `get_owned_items(user)`."""
        row = self.arrays.rows.get_list(user)
        return self.arrays.items["group"][row["item"]], row["group"]

    def is_eligible(self, items: Array | int) -> Array:
        """Return a mask of the `items` that may be listed now: launched, available and recommendable."""
        return self.arrays.items["eligible"][items]

    def get_launch_times(self, items: Array) -> Array:
        """Return for each of `items` its `launched_at`, or else its first sale's time, or else MAX_TIME."""
        return self.arrays.items["launch_time"][items]

    def get_catalogue_launch_times(self, items: Array) -> Array:
        """Return for each of `items` its `launched_at`, or else MAX_TIME."""
        return self.arrays.items["launched_at"][items]

    def compute_decayed_sales(self) -> tuple[Array, Array]:
        """Return each item's sales decayed to the trend time, and its trend, which cannot underflow."""
        trends = np.empty(len(self.items))
        decayed_sales = np.empty(len(self.items))
        trend_time = max(int(self.arrays.counters["trend_time"][0]), 0)
        fill_decayed_sales(self.arrays.items, trend_time, decayed_sales, trends)
        return decayed_sales, trends

    def get_rows(self, users: Array) -> tuple[Array, Array, Array]:
        """Return the concatenated items and ratings of the rows of `users`, and the length of each row."""
        entries, lengths = self.arrays.rows.gather(users)
        launch_groups = self.arrays.items["group"][entries["item"]]
        return entries["item"], self.rating_table[launch_groups, entries["group"]], lengths

    def compute_norms(self, users: Array) -> Array:
        """Return the Euclidean norm of the row of each of `users`."""
        norms: Array = np.sqrt(self.arrays.squared_norms[users]) * self.time_groups.rating_unit
        return norms

    def _apply_erasures(self, erasures: list[Erasure]) -> Array:
        """Delete each user's interactions up to the erasure's time, and return the distinct users."""
        users = self.add_users([erasure.user_id for erasure in erasures])
        for user, erasure in zip(users.tolist(), erasures, strict=True):
            self.erasure_times[user] = max(erasure.time, self.erasure_times.get(user, MIN_TIME))
        distinct_users = np.unique(users)
        self._merge_users(_NO_INTERACTIONS, distinct_users)
        return distinct_users

    def _merge_users(self, new: NewInteractions, other_users: Array) -> None:
        """Merge `new`, and delete the expired and erased interactions of its users and of `other_users`."""
        self.arrays, changes = merge_interactions(
            self.arrays, new, other_users, self._retention_cutoff, self._get_erasure_times, self.items.hashes
        )
        self._sale_changes += changes.view(np.uint8).data

    def _get_erasure_times(self, users: Array) -> Array:
        if not self.erasure_times:
            return np.full(len(users), MIN_TIME)
        return np.fromiter(
            map(self.erasure_times.get, users.tolist(), repeat(MIN_TIME)), np.int64, len(users)
        )

    def _prepare_new_sale_changes(self) -> None:
        """Update the latest buyers, and reserve row and buyer entries, for the changes not yet rated."""
        changes = np.frombuffer(self._sale_changes, SALE_CHANGE, offset=self._rated_change_bytes)
        arrays = self.arrays
        update_latest_buyers(arrays.counters, arrays.interactions.sales, changes)
        rows, _ = arrays.rows.reserve_entries(changes["user"][changes["added"]])
        buyers, _ = arrays.buyers.reserve_entries(changes["item"][changes["added"]])
        if rows is not arrays.rows or buyers is not arrays.buyers:
            self.arrays = arrays._replace(rows=rows, buyers=buyers)

    def _apply_item_changes(self, changes: list[ItemChange]) -> None:
        item_ids = [change.item_id for change in changes]
        items = self.add_items(item_ids)
        self.changed_items.update(items.tolist())
        previous_records = self.arrays.items[items]
        for change, item in zip(changes, items.tolist(), strict=True):
            self._apply_item_change(change, item)
        for item_id, item in dict(zip(item_ids, items.tolist(), strict=True)).items():
            attributes = self.catalogue.encode_attributes(item_id)
            self.attributes[item] = Raw(attributes) if attributes else None
        self.arrays.items["launched_at"][items] = list(map(self.catalogue.get_launch_time, item_ids))
        self.arrays.items["offered"][items] = list(map(self.catalogue.is_offered, item_ids))
        self.availability.record_batch(items, item_ids, previous_records, self.arrays.items[items])
        stored_hashes = self.arrays.items[["first_category", "last_category"]]
        category_hashes = list(map(self.catalogue.compute_category_hashes, item_ids))
        if stored_hashes[items].tolist() != category_hashes:
            stored_hashes[items] = category_hashes
            self.increment_revision()
        set_keys_due_now(self.arrays.item_timers, items)

    def _apply_item_change(self, change: ItemChange, item: int) -> None:
        get_value = self.catalogue.get_value
        previous_categories = get_value(change.item_id, "categories", ())
        self.availability.apply_change(change)
        self.categories.move_item(item, previous_categories, get_value(change.item_id, "categories", ()))
        self.titles[item] = get_value(change.item_id, "title")
