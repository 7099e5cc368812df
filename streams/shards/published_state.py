"""An in-memory copy of each owned user's stored list and neighbours, for change detection."""

from itertools import pairwise

import msgspec
import numpy as np

from recommender.index.index import Index
from recommender.native.arrays import Array, ensure_capacity
from recommender.policies.deferral import compute_added_mask
from recommender.ranking.result import Ranking
from recommender.structures.vocabulary import UNKNOWN
from store.core.leases import Lease
from store.tables.lists import OutgoingList, read_lists
from streams.messages.schemas import ListMessage
from streams.serialization.list_messages import build_list_messages

_UNINDEXED_ITEM = -2  # An item of a stored list that the index lacks. It differs from every ranked item.

# Special values of `similarity_digest`. Neither equals the digest of any similarities.
_DIGEST_UNKNOWN = np.inf  # A previous owner may have stored neighbours.
_DIGEST_DELETED = -np.inf  # No neighbours are stored.

_USER_STATE = np.dtype(
    [
        ("is_loaded", "?"),  # The stored list has been read from Redis.
        ("has_list", "?"),  # `items` holds the whole list that subscribers have.
        ("version", "i8"),
        ("similarity_digest", "f8"),
    ]
)
_NEW_USER_STATE = np.array((False, False, 0, _DIGEST_UNKNOWN), _USER_STATE)

_decode_list = msgspec.json.Decoder(ListMessage).decode
_encode_list = msgspec.json.Encoder().encode


class PublishedState:
    """The last list, version and neighbours of each user, under one lease.

    It is updated before the corresponding write. That is safe because a failed write discards the shard
    processor, and this state with it.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._first_new_user = len(index.users)  # No previous owner can have stored a list for later users.
        self._user_count = 0
        self._user_states: Array = np.zeros(0, _USER_STATE)
        # Item and user indexes by user and rank, padded with UNKNOWN.
        self.items: Array = np.zeros((0, index.settings.top), np.int32)
        self.neighbours: Array = np.zeros((0, index.settings.neighbours), np.int32)
        # The `because` of each of `items`. Only `blend` has any, but a stored list may be from `blend`.
        self._causes: Array = np.zeros((0, index.settings.top), np.int32)
        self._checked_ban_version = index.availability.last_ban_version

    @property
    def nbytes(self) -> int:
        """The size of the per-user arrays."""
        return self._user_states.nbytes + self.items.nbytes + self._causes.nbytes + self.neighbours.nbytes

    def ensure_capacity(self, user_count: int) -> None:
        """Extend the per-user arrays to at least `user_count` rows."""
        self._user_count = user_count
        self._user_states = ensure_capacity(self._user_states, user_count, _NEW_USER_STATE)
        self.items = ensure_capacity(self.items, user_count, UNKNOWN)
        self._causes = ensure_capacity(self._causes, user_count, UNKNOWN)
        self.neighbours = ensure_capacity(self.neighbours, user_count, UNKNOWN)

    async def load_stored_lists(self, lease: Lease, users: Array) -> None:
        """Read from Redis the lists of those `users` that are not yet loaded.

        This must precede comparing, replacing or removing a user's list, so that its version keeps rising.
        """
        unloaded_users = users[~self._user_states["is_loaded"][users] & (users < self._first_new_user)]
        top = self._index.settings.top
        stored_lists = await read_lists(lease.store, self._index.users.ids[unloaded_users].tolist())
        self._user_states["is_loaded"][unloaded_users] = True
        for user, encoded_list in zip(unloaded_users.tolist(), stored_lists, strict=True):
            if encoded_list is None:
                continue
            message = _decode_list(encoded_list)
            items = self._index.items.get_indexes([item.item_id for item in message.items[:top]])
            self.items[user, : len(items)] = np.where(items == UNKNOWN, _UNINDEXED_ITEM, items)
            cause_ids = [item.because for item in message.items[:top] if item.because]
            if cause_ids:  # Their ranks do not matter.
                self._causes[user, : len(cause_ids)] = self._index.items.get_indexes(cause_ids)
            # A list from before Redis restarted may not be the last one sent. Like one that is longer than
            # `top`, it is published again even if unchanged.
            is_trusted = message.version >= lease.lists_trusted_from
            self._user_states["has_list"][user] = is_trusted and len(message.items) <= top
            self._user_states["version"][user] = message.version

    def compare_lists(self, users: Array, ranking: Ranking) -> tuple[Array, Array]:
        """Compare `ranking` with the published lists of `users`.

        Return a mask of the rows that changed, and one by row and rank of the items that are new to a list.
        """
        published_items = self.items[users]
        is_changed = (ranking.items != published_items).any(axis=1) | ~self._user_states["has_list"][users]
        return is_changed, compute_added_mask(published_items, ranking.items)

    def has_ineligible_item(self, users: Array) -> Array:
        """Return a mask of the `users` whose published list has an item that is no longer eligible."""
        items = self.items[users]
        mask: Array = ((items >= 0) & ~self._index.is_eligible(np.maximum(items, 0))).any(axis=1)
        return mask

    def has_banned_cause(self, users: Array | slice) -> Array:
        """Return a mask of the `users` whose published list has a banned item as a `because`."""
        mask: Array = self._index.availability.is_banned(self._causes[users]).any(axis=1)
        return mask

    def find_users_after_ban(self) -> Array:
        """Return the users with a banned `because`, or none if no item was banned since the previous call."""
        ban_version = self._index.availability.last_ban_version
        if ban_version == self._checked_ban_version:
            return np.zeros(0, np.int64)
        self._checked_ban_version = ban_version
        return np.flatnonzero(self.has_banned_cause(slice(self._user_count)))

    def has_list(self, users: Array) -> Array:
        """Return a mask of the `users` whose list is known. `users` may exceed the capacity."""
        mask: Array = users < len(self._user_states)
        mask[mask] = self._user_states["has_list"][users[mask]]
        return mask

    def replace_lists(
        self, users: Array, ranking: Ranking, added_mask: Array, store_time: int
    ) -> list[OutgoingList]:
        """Record `ranking` as the lists of `users`, and return the messages to publish.

        `added_mask` is from `compare_lists`. No version is below `store_time`, in Unix milliseconds.
        """
        user_ids = self._index.users.ids[users].tolist()
        flat_added_ids = self._index.items.ids[ranking.items[added_mask]].tolist()
        row_offsets = [0, *added_mask.sum(axis=1).cumsum().tolist()]
        added_item_ids = [flat_added_ids[start:end] for start, end in pairwise(row_offsets)]
        versions = self._increment_versions(users, store_time)
        self.items[users] = ranking.items
        self._causes[users] = self._index.availability.mask_banned_items(ranking.causes)
        self._user_states["has_list"][users] = True
        messages = build_list_messages(self._index, user_ids, ranking, versions, added_item_ids)
        return list(map(OutgoingList, user_ids, versions, map(_encode_list, messages), strict=True))

    def remove_lists(self, users: Array, store_time: int) -> list[OutgoingList]:
        """Clear the lists and neighbours of `users`, and return their tombstones with new versions."""
        self.items[users] = UNKNOWN
        self._causes[users] = UNKNOWN
        self.neighbours[users] = UNKNOWN
        self._user_states["has_list"][users] = False
        self._user_states["similarity_digest"][users] = _DIGEST_DELETED
        user_ids = self._index.users.ids[users]
        versions = self._increment_versions(users, store_time)
        return [
            OutgoingList(user_id, version, None) for user_id, version in zip(user_ids, versions, strict=True)
        ]

    def replace_neighbours(self, users: Array, ranking: Ranking) -> Array:
        """Record the neighbours in `ranking` for `users`, and return a mask of the rows that changed."""
        # The digest is a weighted sum of the similarities. Distinct weights keep changes from cancelling.
        weights = np.sqrt(np.arange(self.neighbours.shape[1]) + np.pi)
        digests = (ranking.similarities * weights).sum(axis=1)
        is_changed: Array = (ranking.neighbours != self.neighbours[users]).any(axis=1)
        is_changed |= digests != self._user_states["similarity_digest"][users]
        self.neighbours[users] = ranking.neighbours
        self._user_states["similarity_digest"][users] = digests
        return is_changed

    def invalidate_neighbours(self, deleted_users: Array) -> Array:
        """Return the users whose stored neighbours may include one of `deleted_users`.

        Their neighbours are marked as deleted, so the caller must delete them from Redis.
        """
        user_count = self._user_count
        is_deleted = np.zeros(len(self._index.users) + 1, bool)  # UNKNOWN (-1) indexes the extra element.
        is_deleted[deleted_users] = True
        digests = self._user_states["similarity_digest"][:user_count]
        has_deleted_neighbour = is_deleted[self.neighbours[:user_count]].any(axis=1)
        users = np.flatnonzero(has_deleted_neighbour | (digests == _DIGEST_UNKNOWN))
        digests[users] = _DIGEST_DELETED
        return users

    def _increment_versions(self, users: Array, store_time: int) -> list[int]:
        # The lower bound of `store_time` keeps versions rising even if Redis has lost the previous one.
        versions = np.maximum(self._user_states["version"][users] + 1, store_time)
        self._user_states["version"][users] = versions
        return list(versions.tolist())
