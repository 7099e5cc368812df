"""Remove users without interactions from Redis and from the recommendations topic."""

from collections.abc import Iterator
from dataclasses import dataclass

from recommender.native.arrays import Array
from store.core.leases import MAX_FIELDS_PER_WRITE, Lease, WriteBatch
from store.tables.interactions import write_user_deletions
from streams.replica.replica import Replica
from streams.shards.owned_users import OwnedUsers
from streams.shards.published_state import PublishedState
from streams.shards.publisher import Publisher


@dataclass(eq=False)
class UserRemover:
    """Deletes the stored data of erased and expired users under `lease`, and publishes their tombstones."""

    lease: Lease
    replica: Replica
    owned_users: OwnedUsers
    published: PublishedState
    publisher: Publisher

    async def remove_users(self, owned_deleted_users: Array, deleted_users: Array) -> None:
        """Delete `owned_deleted_users`, and stored references to `deleted_users`, who are of any shard."""
        store = self.lease.store
        index = self.replica.index

        # 1. Wait for the publish in progress, since its writes may contain a deleted user.
        if len(deleted_users) or len(owned_deleted_users):
            await self.publisher.wait_until_published()

        # 2. Delete the owned users. A tombstone becomes pending in the same write, because afterwards
        #    nothing else in Redis shows that one is due.
        for chunk in _split_users(owned_deleted_users):
            writes = WriteBatch(store)
            await self.published.load_stored_lists(self.lease, chunk)
            write_user_deletions(store, writes, index, chunk)
            tombstones = self.published.remove_lists(chunk, self.replica.store_time)
            await self.publisher.publish_lists(tombstones, writes)

        # 3. Delete the stored neighbours that may include a deleted user. Their next refresh may be late.
        if len(deleted_users):
            referring_users = self.published.invalidate_neighbours(deleted_users)
            for chunk in _split_users(self.owned_users.select(referring_users)):
                writes = WriteBatch(store)
                writes.delete(store.keys.neighbours, index.users.ids[chunk].tolist())
                await self.lease.write(writes)


def _split_users(users: Array) -> Iterator[Array]:
    for start in range(0, len(users), MAX_FIELDS_PER_WRITE):
        yield users[start : start + MAX_FIELDS_PER_WRITE]
