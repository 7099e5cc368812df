"""The binary format of interactions and rows: one packed array for each user, with stored item indexes."""

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from recommender.events import INTERACTION_LINE
from recommender.native.arrays import Array, ensure_capacity
from store.core.store import Store

if TYPE_CHECKING:
    from recommender.structures.vocabulary import CachedVocabulary

# "item" is a stored item index, "time" is in Unix milliseconds, and "thousandths" is the rating times 1,000.
STORED_INTERACTION = np.dtype([("item", "<u4"), ("time", "<i8"), ("event_type", "u1")])
# An interaction's details follow it as extension records of the same size, whose last byte is a tag in place
# of the event type. Each is left out if its fields are zero. New details need only a new tag.
_EXTENSIONS = {
    255: np.dtype([("order_hash", "<u8"), ("quantity", "<f4"), ("tag", "u1")]),
    254: np.dtype([("value", "<f8"), ("lead_ms", "<u4"), ("tag", "u1")]),
}
_MIN_TAG = 128
STORED_RATING = np.dtype([("item", "<u4"), ("thousandths", "<u4")])
_MAX_IDS_PER_CALL = 2000


def split_into_bytes(entries: Array, lengths: Array) -> list[bytes]:
    """Split `entries` into consecutive slices of `lengths` elements, and return the bytes of each."""
    packed = entries.tobytes()
    end_offsets = (np.cumsum(lengths) * entries.itemsize).tolist()
    return [packed[start:end] for start, end in pairwise([0, *end_offsets])]


def encode_interactions(lines: Array, lengths: Array, stored_item_indexes: Array) -> list[bytes]:
    """Return the stored value of each user, from their concatenated `lines` and their `lengths`."""
    masks = {
        tag: np.logical_or.reduce([lines[name] != 0 for name in _get_detail_names(dtype)])
        for tag, dtype in _EXTENSIONS.items()
    }
    record_counts = np.add.reduce([np.ones(len(lines), np.int64), *masks.values()])
    record_ends = record_counts.cumsum()
    records = np.empty(record_counts.sum(), STORED_INTERACTION)
    positions = record_ends - record_counts
    records["item"][positions] = stored_item_indexes[lines["item"]]
    records["time"][positions] = lines["time"]
    records["event_type"][positions] = lines["event_type"]
    for tag, mask in masks.items():
        positions += mask
        extensions = records.view(_EXTENSIONS[tag])
        extensions["tag"][positions[mask]] = tag
        for name in _get_detail_names(_EXTENSIONS[tag]):
            extensions[name][positions[mask]] = lines[name][mask]
    user_ends = np.append(0, record_ends)[lengths.cumsum()]
    return split_into_bytes(records, np.diff(user_ends, prepend=0))


def decode_interactions(values: list[bytes]) -> Array:
    """Return INTERACTION_LINE records whose "user" indexes `values`, and whose "item" is a stored index."""
    records = np.frombuffer(b"".join(values), STORED_INTERACTION)
    record_counts = np.fromiter(map(len, values), np.int64, len(values)) // STORED_INTERACTION.itemsize
    record_users = np.repeat(np.arange(len(values), dtype=np.uint32), record_counts)
    is_interaction = records["event_type"] < _MIN_TAG
    has_extensions = not is_interaction.all()
    selection = is_interaction if has_extensions else slice(None)
    lines = np.zeros(np.count_nonzero(is_interaction), INTERACTION_LINE)
    lines["user"] = record_users[selection]
    for name in ("item", "time", "event_type"):
        lines[name] = records[name][selection]
    if has_extensions:
        line_indexes = is_interaction.cumsum() - 1
        for tag, dtype in _EXTENSIONS.items():
            mask = records["event_type"] == tag
            for name in _get_detail_names(dtype):
                lines[name][line_indexes[mask]] = records.view(dtype)[name][mask]
    return lines


def _get_detail_names(extension: np.dtype[Any]) -> list[str]:
    return [name for name in extension.names or () if name != "tag"]


class StoredItemIndexes:
    """Maps this process's item indexes, those of `items`, to the stored indexes that all workers share."""

    def __init__(self, store: Store, items: CachedVocabulary) -> None:
        self._store = store
        self._items = items
        self._registered_count = 0
        self.mapping: Array = np.zeros(0, np.uint32)  # local item index -> stored item index

    async def register_new_items(self) -> None:
        """Extend `mapping` to every item. It is complete only until the caller's next `await`."""
        while self._registered_count < len(self._items):
            start = self._registered_count
            end = min(start + _MAX_IDS_PER_CALL, len(self._items))
            stored_indexes = await self._store.run_script("register_items", *self._items.ids[start:end])
            self.mapping = ensure_capacity(self.mapping, end)
            self.mapping[start:end] = stored_indexes
            self._registered_count = end
