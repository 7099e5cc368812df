"""Scratch buffers for building one user's list."""

from typing import NamedTuple

import numpy as np

from recommender.index.interactions import Interactions, get_returned_items
from recommender.native.arrays import Array
from recommender.native.jit import jit_inline
from recommender.structures.top_k import TopK
from recommender.structures.vocabulary import IdStrings


class ListBuilder(NamedTuple):
    """The list under construction. A ranker reuses it for every user."""

    id_strings: IdStrings  # the item ids, which break ties
    top_items: TopK
    exclusion_mask: Array  # by item: True if the list must not contain the item

    @classmethod
    def allocate(cls, top: int, id_strings: IdStrings) -> ListBuilder:
        """Allocate for lists of `top` items. The caller must resize `exclusion_mask` to the item count."""
        return cls(id_strings, TopK.allocate(top), np.zeros(0, bool))


@jit_inline
def set_returned_item_exclusions(
    builder: ListBuilder, interactions: Interactions, user: int, is_excluded: np.bool_
) -> None:
    """Set the exclusion mask to `is_excluded` for the items that `user` has returned and not bought since."""
    returned_items = get_returned_items(interactions, user)
    for position in range(len(returned_items)):
        builder.exclusion_mask[returned_items[position]] = is_excluded
