"""Per-item state in fixed-size blocks, with summaries that let a popularity update skip most blocks."""

from typing import NamedTuple

import numpy as np

from recommender.blend.timelines import MIN_TIMELINE_TIME, Timelines, get_time
from recommender.events import MAX_TIME, MIN_TIME
from recommender.native.arrays import Array, Record, ensure_capacity
from recommender.native.jit import int64, jit_inline
from recommender.structures.ragged_array import get_entries

# By popularity ranking: its window size, which is how many of an item's latest sales it covers.
RANKING_SALE_COUNTS = (1, 3, 12, 96)
LATEST = 0  # the ranking by the time of the last sale, reorders included
ITEMS_PER_BLOCK = 32

# Bits of an item's `flags`.
LAUNCH_GROUP_MASK = 15
NOT_OFFERED = 16

# The fields that ranking reads for each item. In one record they cost a single cache miss.
_ITEM_STATE_DTYPE = np.dtype(
    [
        ("slot", "u2"),  # in the signal accumulators; zero between lists
        ("flags", "u1"),
        ("is_excluded", "?"),  # excluded from the list, or already a candidate
    ]
)
MAX_ITEM_SLOT = np.iinfo(_ITEM_STATE_DTYPE["slot"]).max
_SUMMARY_DTYPE = np.dtype(
    [
        ("first_sale_time", "i8"),
        ("max_launch_time", "i8"),
        ("sale_count", "i8"),  # of the offered items
        ("is_dirty", "?"),  # An item changed after the last `update_block_summary`.
        ("needs_flag_update", "?"),  # An item changed, or is new enough for its flags to depend on the time.
    ],
    align=True,
)


class ItemBlocks(NamedTuple):
    """State by item, and by block of ITEMS_PER_BLOCK consecutive items."""

    # By item and ranking: the time of the window's first sale. An upper bound for any earlier cutoff too.
    window_starts: Array
    item_state: Array  # by item
    is_item_dirty: Array  # by item
    max_window_starts: Array  # by block and ranking
    summaries: Array  # by block

    @classmethod
    def allocate(cls) -> ItemBlocks:
        """Return state for no items."""
        window_starts = np.zeros((0, len(RANKING_SALE_COUNTS)), np.int64)
        return cls(
            window_starts=window_starts,
            item_state=np.zeros(0, _ITEM_STATE_DTYPE),
            is_item_dirty=np.zeros(0, bool),
            max_window_starts=window_starts,
            summaries=np.zeros(0, _SUMMARY_DTYPE),
        )

    def ensure_item_capacity(self, item_count: int) -> ItemBlocks:
        """Return this state with capacity for at least `item_count` items."""
        block_count = -(-item_count // ITEMS_PER_BLOCK)
        initial_item_state = np.array((0, NOT_OFFERED, False), _ITEM_STATE_DTYPE)
        initial_summary = np.array((MAX_TIME, MIN_TIME, 0, False, False), _SUMMARY_DTYPE)
        return ItemBlocks(
            window_starts=ensure_capacity(
                self.window_starts, block_count * ITEMS_PER_BLOCK, MIN_TIMELINE_TIME
            ),
            # A field view of fewer than 2 records is typed as contiguous, which would recompile the kernels.
            item_state=ensure_capacity(self.item_state, max(item_count, 2), initial_item_state),
            is_item_dirty=ensure_capacity(self.is_item_dirty, item_count),
            max_window_starts=ensure_capacity(self.max_window_starts, block_count, MIN_TIMELINE_TIME),
            summaries=ensure_capacity(self.summaries, block_count, initial_summary),
        )

    def mark_dirty(self, items: Array) -> None:
        """Record that the sales, launch time or availability of `items` changed."""
        self.is_item_dirty[items] = True
        self.summaries["is_dirty"][items // ITEMS_PER_BLOCK] = True


@jit_inline
def update_block_summary(
    blocks: ItemBlocks, items: Array, timelines: Timelines, block: int, end_item: int
) -> None:
    """Recompute the window starts and the summary of `block`, whose items end before `end_item`."""
    summary: Record = blocks.summaries[block]
    summary.first_sale_time = MAX_TIME
    summary.max_launch_time = MIN_TIME
    summary.is_dirty = False
    summary.needs_flag_update = True
    for ranking_index in range(len(RANKING_SALE_COUNTS)):
        blocks.max_window_starts[block, ranking_index] = MIN_TIMELINE_TIME
    for item in range(block * ITEMS_PER_BLOCK, end_item):
        if blocks.is_item_dirty[item]:
            blocks.is_item_dirty[item] = False
            sales = get_entries(timelines.by_item, int64(item))
            for ranking_index, window_size in enumerate(RANKING_SALE_COUNTS):
                blocks.window_starts[item, ranking_index] = (
                    get_time(sales[max(len(sales) - window_size, 0)]) if len(sales) else MIN_TIMELINE_TIME
                )
            reorders = get_entries(timelines.reorders, int64(item))
            if len(reorders):
                last_reorder_time = get_time(reorders[len(reorders) - 1])
                blocks.window_starts[item, LATEST] = max(
                    blocks.window_starts[item, LATEST], last_reorder_time
                )
        for ranking_index in range(len(RANKING_SALE_COUNTS)):
            blocks.max_window_starts[block, ranking_index] = max(
                blocks.max_window_starts[block, ranking_index], blocks.window_starts[item, ranking_index]
            )
        summary.first_sale_time = min(summary.first_sale_time, items[item].first_sale_time)
        if items[item].launch_time != MAX_TIME:
            summary.max_launch_time = max(summary.max_launch_time, items[item].launch_time)
