"""The parameters of an on-demand ranking request."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from recommender.native.arrays import Array
from recommender.structures.vocabulary import NO_ITEMS


class RankingQuery(NamedTuple):
    """A list length and item filters. The arrays hold item indexes."""

    top: int
    cart: Array = NO_ITEMS  # treated as just bought, and never listed
    excluded: Array = NO_ITEMS
    allowed: Array | None = None  # None allows every item

    @contextmanager
    def apply_exclusions(self, exclusion_mask: Array) -> Iterator[None]:
        """Set `exclusion_mask` for the items that must not be listed, and clear the whole mask on exit."""
        if self.allowed is not None:
            exclusion_mask[:] = True
            exclusion_mask[self.allowed] = False
        exclusion_mask[self.excluded] = True
        exclusion_mask[self.cart] = True
        try:
            yield
        finally:
            exclusion_mask[:] = False
