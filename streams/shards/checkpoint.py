"""The Redis writes of a checkpoint. `ShardProcessor.write_checkpoint` defines their order.

Every write is checked against the lease, and is limited in size so that it never blocks Redis for long.
"""

from collections.abc import Iterator

import numpy as np

from recommender.index.index import Index
from recommender.native.arrays import Array
from store.core.leases import Lease, WriteBatch
from store.tables.encoding import StoredItemIndexes
from store.tables.interactions import write_interactions, write_items, write_user_deletions
from store.tables.rows import write_rows
from streams.replica.replica import Replica
from streams.replica.user_queue import UserQueue
from streams.shards.published_state import PublishedState
from streams.shards.publisher import Publisher

MAX_INTERACTIONS_PER_WRITE = 100_000
MAX_FIELDS_PER_WRITE = 2000
_MAX_STALE_ROWS_PER_ROUND = 500  # Writing them delays the lists of the round's buyers.


class CheckpointWriter:
    """Writes items, interactions, rows, norms and the log position of a lease's shards."""

    def __init__(self, lease: Lease, index: Index) -> None:
        self._lease = lease
        self._store = lease.store
        self._index = index
        self._stored_items = StoredItemIndexes(lease.store, index.items)
        self.saved_position = lease.saved_position
        # Users whose ratings may have changed although their interactions did not.
        self.stale_rows = UserQueue()

    async def save_items(self, item_ids: list[str]) -> None:
        """Write the catalogue fields of `item_ids`."""
        for start in range(0, len(item_ids), MAX_FIELDS_PER_WRITE):
            writes = WriteBatch(self._store)
            write_items(self._store, writes, self._index, item_ids[start : start + MAX_FIELDS_PER_WRITE])
            await self._lease.write(writes)

    async def save_users(self, users: Array) -> Array:
        """Write the interactions, rows and norms of `users`, and return the users without interactions.

        Nothing is written for the returned users, so the caller must remove them.
        """
        deleted_chunks = [users[:0]]
        for chunk in self._split_users(users):
            await self._stored_items.register_new_items()
            # The index can change during any await. There is none from here to the write, so every item
            # that is encoded has a stored index.
            writes = WriteBatch(self._store)
            has_interactions = self._index.has_interactions(chunk)
            present_users = chunk[has_interactions]
            write_interactions(self._store, writes, self._index, present_users, self._stored_items.mapping)
            write_rows(self._store, writes, self._index, present_users, self._stored_items.mapping)
            await self._lease.write(writes)
            deleted_chunks.append(chunk[~has_interactions])
        return np.concatenate(deleted_chunks)

    async def save_stale_rows(self) -> None:
        """Write the rows and norms of up to _MAX_STALE_ROWS_PER_ROUND users from `stale_rows`."""
        for chunk in self._split_users(self.stale_rows.pop_users(_MAX_STALE_ROWS_PER_ROUND)):
            await self._stored_items.register_new_items()
            writes = WriteBatch(self._store)
            present_users = chunk[self._index.has_interactions(chunk)]
            write_rows(self._store, writes, self._index, present_users, self._stored_items.mapping)
            await self._lease.write(writes)

    async def save_position(self, position: int) -> None:
        """Record that all changes up to log `position` are written, which lets Redis trim the log to it."""
        if position != self.saved_position:
            await self._lease.write(WriteBatch(self._store), position)
            self.saved_position = position

    def _split_users(self, users: Array) -> Iterator[Array]:
        """Yield chunks of `users` within both write limits. A user above the limit forms a chunk alone."""
        while len(users):
            interaction_counts = self._index.arrays.interactions.get_lengths(users[:MAX_FIELDS_PER_WRITE])
            chunk_size = max(
                1, int(np.searchsorted(np.cumsum(interaction_counts), MAX_INTERACTIONS_PER_WRITE))
            )
            yield users[:chunk_size]
            users = users[chunk_size:]


class UserRemover:
    """Removes users without interactions from Redis and from the recommendations topic."""

    def __init__(
        self, lease: Lease, replica: Replica, published: PublishedState, publisher: Publisher
    ) -> None:
        self._lease = lease
        self._store = lease.store
        self._replica = replica
        self._published = published
        self._publisher = publisher

    async def remove_users(self, users: Array) -> None:
        """Delete the stored data of `users`, and publish their tombstones.

        A tombstone becomes pending in the same write as the deletion, because after the deletion nothing
        else in Redis shows that one is due.
        """
        for start in range(0, len(users), MAX_FIELDS_PER_WRITE):
            chunk = users[start : start + MAX_FIELDS_PER_WRITE]
            writes = WriteBatch(self._store)
            await self._published.load_stored_lists(self._lease, chunk)
            write_user_deletions(self._store, writes, self._replica.index, chunk)
            tombstones = self._published.remove_lists(chunk, self._replica.store_time)
            await self._publisher.publish_lists(tombstones, writes)

    async def delete_stored_neighbours(self, users: Array) -> None:
        """Delete the stored neighbours of `users` now, since their next refresh may be much later."""
        for start in range(0, len(users), MAX_FIELDS_PER_WRITE):
            chunk = users[start : start + MAX_FIELDS_PER_WRITE]
            writes = WriteBatch(self._store)
            writes.delete(self._store.keys.neighbours, self._replica.index.users.ids[chunk].tolist())
            await self._lease.write(writes)
