"""An inverted index from category names to items."""

from collections.abc import Iterable

import numpy as np

from recommender.native.arrays import Array
from recommender.structures.vocabulary import NO_ITEMS


class Categories:
    """The item indexes in each non-empty category."""

    def __init__(self) -> None:
        self._item_sets: dict[str, set[int]] = {}
        self._cached_arrays: dict[str, Array] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._item_sets

    def move_item(self, item: int, old_names: Iterable[str], new_names: Iterable[str]) -> None:
        """Move `item` from its current categories, `old_names`, to `new_names`."""
        for name in set(old_names) ^ set(new_names):
            items = self._item_sets.setdefault(name, set())
            if item in items:
                items.remove(item)
            else:
                items.add(item)
            self._cached_arrays.pop(name, None)
            if not items:
                del self._item_sets[name]

    def get_items(self, names: Iterable[str]) -> Array:
        """Return the items in the categories `names`, unordered and repeated once per matching category."""
        known_names = self._item_sets.keys() & names
        for name in known_names - self._cached_arrays.keys():
            self._cached_arrays[name] = np.fromiter(self._item_sets[name], np.int64)
        return np.concatenate([NO_ITEMS, *(self._cached_arrays[name] for name in known_names)])
