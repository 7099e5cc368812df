"""A worker's in-memory copy of all users and items: the stored checkpoint, with the log applied to it."""

import asyncio
import time
from collections import deque
from dataclasses import replace

import numpy as np

from recommender.api.warm_up import warm_up_kernels
from recommender.events import MIN_TIME, Erasure, Events
from recommender.index.index import Index
from recommender.native.arrays import Array, ensure_capacity
from recommender.native.memory import release_freed_memory
from recommender.user_ids import normalize_user_id
from store.core.health import check_health
from store.core.store import Store
from store.core.worker_name import get_worker_name
from store.event_log.log import EventLog, LogEntry
from store.event_log.reader import EntryFields, LogReader
from store.tables.interactions import (
    compute_erasure_hash,
    read_interactions,
    read_items,
)
from store.tables.settings import VersionedSettings, read_settings
from streams.common.timing import PipelineTiming
from streams.replica.backfill_detector import BackfillDetector, LivePurchaseListener
from streams.replica.change_subscription import ChangeSubscription
from streams.replica.erasure_markers import ErasureMarkers
from streams.replica.guarded_ranker import GuardedRanker, LockedRanker

_RETENTION_RENEWAL_PERIOD = 5.0  # seconds; well below the 30 s for which `retain_from` keeps the log
_MEMORY_RELEASE_PERIOD = 5.0  # seconds
_APPLY_TIME_BUDGET = 0.010  # seconds


class SettingsChangedError(Exception):
    """The next log entry has newer settings than the replica, which must be loaded again."""


class Replica:
    """The index and ranker at a position in the log, and the record of what has changed in them.

    Only the replica's own methods change it. Other code reads its attributes, ranks and trains through
    `guarded_ranker`, and follows changes through `subscribe`.
    """

    def __init__(self, store: Store, settings: VersionedSettings, settings_position: int) -> None:
        """Create an empty replica under `settings`, which took effect at log position `settings_position`."""
        self.store = store
        self.versioned_settings = settings
        self.settings_position = settings_position
        self.reader = LogReader(store, get_worker_name())
        self.index = Index(settings.settings)
        self.guarded_ranker = GuardedRanker(self.index)
        self.backfill_detector = BackfillDetector()
        self._subscription: ChangeSubscription | None = None

        # Copied from the last applied entry.
        self.position = 0
        self.store_time = 0  # Redis's time, in Unix milliseconds
        self.is_lagging = False
        self.is_recovering = False

        # In seconds of `time.monotonic`.
        self.last_event_at = -np.inf
        self._memory_released_at = time.monotonic()

        # The log position of the last change to each user and item. A new shard processor compares these
        # with its lease's saved position to find what the previous owner had not saved.
        self._user_positions: Array = np.zeros(0, np.int64)
        self._item_positions: dict[str, int] = {}

        # The erasure times of users who are not in the index, by the keyed hash of the user id.
        self._erasure_markers = ErasureMarkers()
        self.purged_user_count = 0  # Their indexes are never reused.
        # Log positions in ascending order, each with the users who had no interactions left after it.
        self._purge_queue: deque[tuple[int, Array]] = deque()
        # Only during loading: the item index of each stored item index.
        self._items_by_stored_index: Array = np.zeros(0, np.int64)

    @classmethod
    async def load(cls, store: Store) -> Replica:
        """Return a replica of the checkpoint in `store`. The caller applies the log after its `position`."""
        await check_health(store)
        settings, settings_position = await read_settings(store)
        await asyncio.to_thread(warm_up_kernels, settings.settings.ranker)
        replica = cls(store, settings, settings_position)
        async with replica.guarded_ranker.lock() as locked:
            await replica._load_checkpoint(locked)
        return replica

    def subscribe(
        self, saved_position: int, on_live_purchases: LivePurchaseListener, timing: PipelineTiming
    ) -> ChangeSubscription:
        """Return a subscription to all changes after log position `saved_position`.

        It replaces the previous subscription, since the index's changed rows can be drained only once.
        """
        subscription = ChangeSubscription(self.index, saved_position, on_live_purchases, timing)
        subscription.record_changes(
            self.position,
            np.flatnonzero(self._user_positions > saved_position),
            [item_id for item_id, position in self._item_positions.items() if position > saved_position],
        )
        self._subscription = subscription
        return subscription

    def has_changed_since(self, users: Array, position: int) -> Array:
        """Return a mask of the `users` whose interactions changed after log `position`."""
        mask: Array = self._user_positions[users] > position
        return mask

    async def apply_entries(self, raw_entries: deque[tuple[int, EntryFields]]) -> int:
        """Pop and apply entries from the front of `raw_entries`, for up to _APPLY_TIME_BUDGET.

        Return the position of the last of them that had no backlog, or 0. Raise SettingsChangedError at the
        first entry with newer settings.
        """
        caught_up_position = 0
        # Several entries share one acquisition of the lock, since each may wait for a ranking batch.
        async with self.guarded_ranker.lock() as locked:
            deadline = time.monotonic() + _APPLY_TIME_BUDGET
            while raw_entries and time.monotonic() <= deadline:
                entry = LogEntry.from_fields(*raw_entries.popleft(), self.store.migrated_at)
                if entry.settings_at > self.settings_position:
                    raise SettingsChangedError
                self._apply_entry(entry, locked)
                if not (entry.is_lagging or entry.is_recovering):
                    caught_up_position = entry.position
        return caught_up_position

    async def _load_checkpoint(self, locked: LockedRanker) -> None:
        """Load the stored items, interactions and weights.

        The log is retained from before the first read until loading ends. Other workers may write newer
        checkpoints meanwhile, which is safe because applying an event twice changes nothing.
        """
        self.position, stream_time = await self.reader.retain_from()
        self._erasure_markers = await ErasureMarkers.load(self.store)
        self.index.set_stream_time(stream_time)
        weights = await EventLog(self.store).get_weights()
        loaders = ((read_items, self._add_events), (read_interactions, self._add_stored_interactions))
        # One index update at a time runs on a thread, while the next chunk is read.
        index_update: asyncio.Future[object] = asyncio.ensure_future(asyncio.sleep(0))
        try:
            for read_chunks, add_chunk in loaders:
                async for events in read_chunks(self.store):
                    await self.reader.retain_from(self.position)
                    await index_update
                    index_update = asyncio.ensure_future(asyncio.to_thread(add_chunk, events))
            await index_update
            index_update = asyncio.ensure_future(asyncio.to_thread(self._finish_loading, weights, locked))
            while True:
                done, _ = await asyncio.wait([index_update], timeout=_RETENTION_RENEWAL_PERIOD)
                if done:
                    break
                await self.reader.retain_from(self.position)
        finally:
            await index_update

    def _add_stored_interactions(self, events: Events) -> None:
        """Add one chunk of stored interactions to the index, without computing ratings."""
        index = self.index
        lines = events.lines
        erasures = self._attach_earlier_erasures(events).erasures
        users = index.add_users(events.user_ids)
        # The item ids of each chunk start with those of the previous chunk, so only the rest are looked up.
        if new_item_ids := events.item_ids[len(self._items_by_stored_index) :]:
            self._items_by_stored_index = np.append(
                self._items_by_stored_index, index.add_items(new_item_ids)
            )
        self._add_events(Events(erasures=erasures))
        items = self._items_by_stored_index[lines["item"]]
        index.add_interactions(lines, users[lines["user"]], items)

    def _finish_loading(self, weights: bytes, locked: LockedRanker) -> None:
        """Compute the ratings of all loaded chunks, and initialize the ranker from `weights`, if any."""
        self._items_by_stored_index = np.zeros(0, np.int64)
        # Rating all chunks in one pass allocates each item's lists once, at their full length.
        self.index.set_stream_time(self.index.stream_time)
        if weights and locked.trainable:
            locked.trainable.discard_training_examples()
            locked.trainable.load_weights(weights)
        else:  # A shop that switches to `blend` trains on its stored purchases.
            locked.ranker.apply_index_changes()
        release_freed_memory()

    def _apply_entry(self, entry: LogEntry, locked: LockedRanker) -> None:
        """Apply `entry`, the next in the log, and mark what it changed."""
        expired_users = self.index.expire_interactions(entry.retention_cutoff or MIN_TIME)
        users = self._add_events(entry.events)
        self.index.set_stream_time(entry.stream_time)
        on_live_purchases = self._subscription.on_live_purchases if self._subscription else None
        self.backfill_detector.record_entry(entry, users, self.index, on_live_purchases)
        if len(expired_users):
            users = np.union1d(users, expired_users)

        self.position = entry.position
        self.store_time = entry.store_time
        self.is_lagging = entry.is_lagging
        self.is_recovering = entry.is_recovering
        if (
            entry.weights
            and locked.trainable
            and self.guarded_ranker.is_newer_than_own_weights(entry.position)
        ):
            locked.trainable.load_weights(entry.weights)
        if len(entry.events):
            self.last_event_at = time.monotonic()

        self._user_positions[users] = entry.position
        deleted_users = users[~self.index.has_interactions(users)]
        if len(deleted_users):
            self._purge_queue.append((entry.position, deleted_users))
        item_ids = [change.item_id for change in entry.events.item_changes]
        self._item_positions.update(dict.fromkeys(item_ids, entry.position))
        if self._subscription:
            self._subscription.record_changes(entry.position, users, item_ids)

        if not entry.is_lagging and time.monotonic() >= self._memory_released_at + _MEMORY_RELEASE_PERIOD:
            release_freed_memory()
            self._memory_released_at = time.monotonic()

    async def purge_deleted_users(self) -> set[str]:
        """Remove the ids of users without interactions from the index, and return those ids.

        A user is purged only after the log is trimmed past their deletion. Every shard has then saved it,
        so no shard processor still needs the id.
        """
        purged_user_ids: set[str] = set()
        while self._purge_queue and self._purge_queue[0][0] <= self.reader.trimmed_position:
            position, users = self._purge_queue.popleft()
            async with self.guarded_ranker.lock() as locked:
                locked.ranker.apply_index_changes()  # It finds their sales by their hashes, so it runs first.
                is_unchanged = self._user_positions[users] == position
                for user in users[is_unchanged].tolist():
                    purged_user_ids.add(self.index.users.ids[user])
                    self._purge_user(user)
                    locked.ranker.delete_user(user)
        return purged_user_ids

    def _purge_user(self, user: int) -> None:
        erasure_time = self.index.erasure_times.pop(user, None)
        if erasure_time is not None:
            user_hash = compute_erasure_hash(self.store, self.index.users.ids[user])
            self._erasure_markers[user_hash] = erasure_time
        self.index.users.delete(user)
        self.purged_user_count += 1
        self._user_positions[user] = 0

    def _add_events(self, events: Events) -> Array:
        """Add `events` to the index, extend the per-user arrays, and return the users that `events` name."""
        touched_users = self.index.add_events(self._attach_earlier_erasures(events))
        user_count = len(self.index.users)
        if user_count > len(self._user_positions):
            self._user_positions = ensure_capacity(self._user_positions, user_count)
            self.backfill_detector.ensure_capacity(len(self._user_positions))
        return touched_users

    def _attach_earlier_erasures(self, events: Events) -> Events:
        """Return `events` with an erasure for each new user id that has a marker, and consume those markers.

        A marker holds only a hash, so it can be matched to its user only when the id appears again.
        """
        if not self._erasure_markers:
            return events
        erasures = list(events.erasures)
        user_ids = events.user_ids + [erasure.user_id for erasure in erasures]
        for id_index in np.flatnonzero(self.index.users.get_indexes(user_ids) < 0):
            user_id = user_ids[id_index]
            if erasure_time := self._erasure_markers.pop(compute_erasure_hash(self.store, user_id), None):
                erasures.append(Erasure(user_id, erasure_time))
        for user_id in events.original_user_ids:
            if erasure_time := self._erasure_markers.pop(compute_erasure_hash(self.store, user_id), None):
                erasures.append(Erasure(normalize_user_id(user_id), erasure_time))
        return replace(events, erasures=erasures)
