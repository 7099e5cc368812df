"""Which users belong to the shards of a lease."""

import sys

import numpy as np

from recommender.index.index import Index
from recommender.native.arrays import Array
from store.core.leases import ITEM_SHARD, SHARD_COUNT

# There are 256 shards, so `compute_shard` of a user id is the lowest byte of its 4-byte CRC-32.
_SHARD_BYTES = slice(0 if sys.byteorder == "little" else 3, None, 4)


class OwnedUsers:
    """Selects the users of `index` who are in `shards`."""

    def __init__(self, index: Index, shards: list[int]) -> None:
        self._index = index
        self._owns_shard = np.isin(np.arange(SHARD_COUNT), shards)
        # The owner of ITEM_SHARD also saves the catalogue and trains the ranker.
        self.owns_items = ITEM_SHARD in shards

    def compute_mask(self, users: Array | slice) -> Array:
        """Return a mask of the `users` who are owned."""
        user_shards = self._index.users.hashes.view(np.uint8)[_SHARD_BYTES]
        mask: Array = self._owns_shard[user_shards[users]]
        return mask

    def select(self, users: Array) -> Array:
        """Return those of `users` who are owned."""
        owned_users: Array = users[self.compute_mask(users)]
        return owned_users
