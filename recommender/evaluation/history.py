"""A shop's events in time order, and their division into a training and a test period."""

from dataclasses import dataclass, replace

import numpy as np

from recommender.evaluation.errors import TooLittleDataError
from recommender.events import MAX_TIME, EventType, ItemChange
from recommender.index.index import Index
from recommender.native.arrays import Array, argsort_by_keys

TEST_FRACTION = 0.2


@dataclass(frozen=True)
class History:
    """The input of an evaluation. Times are Unix milliseconds."""

    user_ids: list[str]  # by user index
    item_ids: list[str]  # by item index
    interactions: Array  # INTERACTION_LINE records, by time, user and item
    launches: list[ItemChange]  # oldest first, each timestamped with its launch time
    initial_item_changes: list[ItemChange]  # item fields that apply from the start of the replay

    @classmethod
    def from_index(cls, index: Index) -> History:
        """Extract the interactions, launches and categories of `index`.

        Stock and bans are omitted: only their final state is known, which would leak future information.
        """
        launches = []
        initial_item_changes = []
        for item_id, fields in index.catalogue.items():
            initial_fields = {}
            if "categories" in fields:
                initial_fields["categories"] = fields["categories"].value
            initial_item_changes.append(ItemChange(item_id, 0, initial_fields))
            launch_time = index.catalogue.get_launch_time(item_id)
            if launch_time != MAX_TIME:
                launches.append(ItemChange(item_id, launch_time, {"launched_at": launch_time}))
        return cls(
            user_ids=index.users.ids[: len(index.users)].tolist(),
            item_ids=index.items.ids[: len(index.items)].tolist(),
            interactions=_extract_interactions(index),
            launches=sorted(launches, key=lambda launch: launch.time),
            initial_item_changes=initial_item_changes,
        )

    @property
    def purchases(self) -> Array:
        """One purchase for each user, item and time, including those that a later refund cancels."""
        purchases = self.interactions[self.interactions["event_type"] == EventType.PURCHASE]
        distinct_purchases: Array = purchases[_find_group_starts(purchases)]
        return distinct_purchases

    @property
    def test_start(self) -> int:
        """The start time of the last TEST_FRACTION of the purchases. Equal timestamps stay in one period."""
        times = self.purchases["time"]
        if len(times) == 0 or times[0] == times[-1]:
            raise TooLittleDataError("it needs purchases at two different times at least")
        quantile_time = times[int(len(times) * (1 - TEST_FRACTION))]
        second_distinct_time = times[np.searchsorted(times, times[0], "right")]
        return int(max(quantile_time, second_distinct_time))  # The training period must not be empty.

    def get_training_history(self) -> History:
        """Return a copy with only the interactions and launches before `test_start`."""
        test_start = self.test_start
        interactions = self.interactions[self.interactions["time"] < test_start]
        launches = [launch for launch in self.launches if launch.time < test_start]
        return replace(self, interactions=interactions, launches=launches)


def _extract_interactions(index: Index) -> Array:
    """Return the interactions of all users in `index` as INTERACTION_LINE records, oldest first."""
    lines, _ = index.get_interactions(np.arange(len(index.users)))
    lines = lines[argsort_by_keys(lines["user"], lines["item"], lines["time"])]

    # A purchase that is cancelled or wholly refunded at its own time is not a basket, so drop both.
    groups = _find_group_starts(lines).cumsum()
    is_purchase = lines["event_type"] == EventType.PURCHASE
    is_whole_reversal = ~is_purchase & (
        (lines["quantity"] == 0) | (lines["event_type"] == EventType.CANCELLATION)
    )
    is_void_group = (np.bincount(groups, is_purchase) > 0) & (np.bincount(groups, is_whole_reversal) > 0)
    lines = lines[~is_void_group[groups]]
    return lines[np.argsort(lines["time"], kind="stable")]


def _find_group_starts(lines: Array) -> Array:
    """Return a mask of the `lines` that differ from their predecessor in user, item or time."""
    keys = lines[["user", "item", "time"]]
    is_start = np.ones(len(lines), bool)
    is_start[1:] = keys[1:] != keys[:-1]
    return is_start
