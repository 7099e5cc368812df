"""Data derived from the interactions and stored for external readers: rating rows, norms and neighbours."""

from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from recommender.native.arrays import Array
from recommender.user_ids import normalize_user_id
from store.core.keys import FORMAT_VERSION
from store.core.leases import WriteBatch
from store.core.store import Store
from store.tables.encoding import STORED_RATING, split_into_bytes

if TYPE_CHECKING:
    from recommender.index.index import Index

_RATING_SCALE = 1000  # Ratings are stored in thousandths.


def write_rows(
    store: Store, writes: WriteBatch, index: Index, users: Array, stored_item_indexes: Array
) -> None:
    """Add the rating rows and norms of `users`, which are indexes into `index`, to `writes`.

    `stored_item_indexes` is `StoredItemIndexes.mapping`.
    """
    items, ratings, lengths = index.get_rows(users)
    packed = np.empty(len(items), STORED_RATING)
    packed["item"] = stored_item_indexes[items]
    packed["thousandths"] = np.rint(ratings * _RATING_SCALE)
    user_ids = index.users.ids[users].tolist()
    writes.set(store.keys.rows, user_ids, split_into_bytes(packed, lengths))
    writes.set(store.keys.norms, user_ids, map(orjson.dumps, index.compute_norms(users).tolist()))


def write_neighbours(
    store: Store,
    writes: WriteBatch,
    user_ids: list[str],
    neighbours: list[list[str]],
    similarities: list[list[float]],
) -> None:
    """Add to `writes` the ids of the `neighbours` of each of `user_ids`, and their `similarities`."""
    writes.set(store.keys.neighbours, user_ids, map(orjson.dumps, zip(neighbours, similarities, strict=True)))


async def inspect_user(store: Store, user_id: str) -> dict[str, Any] | None:
    """Return a snapshot of the ratings, norm, neighbours and list of `user_id`, or None without a row."""
    if store.format_version == FORMAT_VERSION:  # Format 1 stores ids as they were given.
        user_id = normalize_user_id(user_id)
    keys = store.keys
    async with store.redis.pipeline(transaction=True) as transaction:
        for key in (keys.rows, keys.norms, keys.neighbours, keys.lists):
            transaction.hget(key, user_id)
        packed_row, norm, neighbours_json, list_json = await transaction.execute()
    if packed_row is None:
        return None
    row = np.frombuffer(packed_row, STORED_RATING)
    async with store.redis.pipeline(transaction=False) as pipeline:
        for stored_item_index in row["item"].tolist():
            pipeline.lindex(keys.item_ids, stored_item_index)
        item_ids = map(bytes.decode, await pipeline.execute())
    ratings = (row["thousandths"] / _RATING_SCALE).tolist()
    return {
        "ratings": dict(sorted(zip(item_ids, ratings, strict=True))),
        "norm": float(norm),
        "neighbours": [
            {"user_id": neighbour_id, "similarity": similarity}
            for neighbour_id, similarity in zip(*orjson.loads(neighbours_json or b"[]"), strict=True)
        ],
        "list": orjson.loads(list_json or b"null"),
    }
