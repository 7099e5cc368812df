"""Maintain each user's purchase count as of a cutoff time, so that no feature depends on a later purchase."""

from recommender.blend.item_blocks import ITEMS_PER_BLOCK, LATEST, ItemBlocks
from recommender.blend.neighbours import NeighbourState
from recommender.blend.timelines import Timelines, count_sales_before, get_time
from recommender.native.arrays import Array
from recommender.native.jit import int64, jit_inline, kernel, unchecked_kernel
from recommender.structures.ragged_array import get_entries


@kernel
def update_changed_purchase_counts(
    neighbour_state: NeighbourState, timelines: Timelines, changes: Array
) -> None:
    """Recount the purchases of each user in `changes`, at the current cutoff."""
    for position in range(len(changes)):
        if position == 0 or changes[position].user != changes[position - 1].user:
            _update_purchase_count(neighbour_state, timelines, int64(changes[position].user))


@unchecked_kernel
def update_purchase_counts_before(
    neighbour_state: NeighbourState, timelines: Timelines, blocks: ItemBlocks, cutoff_time: int
) -> None:
    """Move the cutoff to `cutoff_time`, and recount the users with a purchase between the two cutoffs.

    The summaries of `blocks` must be up to date.
    """
    start_time = min(neighbour_state.count_cutoff[0], cutoff_time)
    end_time = max(neighbour_state.count_cutoff[0], cutoff_time)
    neighbour_state.count_cutoff[0] = cutoff_time
    if start_time == end_time:
        return
    for block in range(len(blocks.max_window_starts)):
        if blocks.max_window_starts[block, LATEST] < start_time:
            continue
        for item in range(block * ITEMS_PER_BLOCK, (block + 1) * ITEMS_PER_BLOCK):
            if blocks.window_starts[item, LATEST] >= start_time:
                sales = get_entries(timelines.by_item, item)
                reorders = get_entries(timelines.reorders, item)
                _recount_buyers(neighbour_state, timelines, sales, start_time, end_time)
                _recount_buyers(neighbour_state, timelines, reorders, start_time, end_time)


@jit_inline
def _recount_buyers(
    neighbour_state: NeighbourState, timelines: Timelines, sales: Array, start_time: int, end_time: int
) -> None:
    """Recount the purchases of the buyer of each of `sales` from `start_time` until before `end_time`."""
    for position in range(count_sales_before(sales, start_time), len(sales)):
        if get_time(sales[position]) >= end_time:
            break
        _update_purchase_count(neighbour_state, timelines, int64(sales[position].other_index))


@jit_inline
def _update_purchase_count(neighbour_state: NeighbourState, timelines: Timelines, user: int) -> None:
    purchase_count = count_sales_before(get_entries(timelines.by_user, user), neighbour_state.count_cutoff[0])
    neighbour_state.user_state[user].purchase_count = min(purchase_count, len(neighbour_state.damping) - 1)
