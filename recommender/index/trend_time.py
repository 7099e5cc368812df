"""The trend time, as of which the items' sales are decayed.

It is the stream time, but stops _MAX_QUIET_PERIOD after the last sale to the second-latest buyer. So earlier
sales do not decay while at most one account buys, and that account's purchases cannot outweigh them.
"""

from recommender.events import DAY, MIN_TIME
from recommender.index.index_arrays import IndexArrays
from recommender.index.interactions import get_time
from recommender.native.arrays import Array, Record
from recommender.native.jit import gil_kernel, int64, jit_inline
from recommender.structures.ragged_array import RaggedArray, get_entries
from recommender.structures.timer_tree import set_due_now
from recommender.structures.vocabulary import UNKNOWN

_MAX_QUIET_PERIOD = DAY


@gil_kernel
def update_latest_buyers(counters: Array, sales: RaggedArray, changes: Array) -> None:
    """Update the latest buyer and the two last sale times in `counters`. `sales` reflects `changes`."""
    state = counters[0]
    needs_scan = False
    for position in range(len(changes)):
        change = changes[position]
        if change.added:
            _record_sale(state, int64(change.user), change.time)
        elif change.time >= state.second_buyer_time:
            needs_scan = True
    if needs_scan:
        state.latest_buyer = UNKNOWN
        state.latest_buyer_time = MIN_TIME
        state.second_buyer_time = MIN_TIME
        for user in range(len(sales.spans)):
            user_sales = get_entries(sales, user)
            if len(user_sales):
                _record_sale(state, user, get_time(user_sales[len(user_sales) - 1]))


@jit_inline
def prepare_trend_time(arrays: IndexArrays, stream_time: int) -> int:
    """Return the trend time for `stream_time`, and make the users due whose sales it may reclassify.

    Only the latest buyer can have sales between the two times. Timers cover those after `stream_time`.
    """
    state = arrays.counters[0]
    trend_time = stream_time
    if state.second_buyer_time != MIN_TIME:
        trend_time = min(stream_time, state.second_buyer_time + _MAX_QUIET_PERIOD)
    sole_buyer = state.latest_buyer if trend_time < stream_time else UNKNOWN
    if trend_time != state.trend_time:
        if state.sole_buyer != UNKNOWN:
            set_due_now(arrays.user_timers, state.sole_buyer)
        if sole_buyer != UNKNOWN:
            set_due_now(arrays.user_timers, sole_buyer)
    state.sole_buyer = sole_buyer
    return int64(trend_time)


@jit_inline
def _record_sale(state: Record, user: int, time: int) -> None:
    if user == state.latest_buyer:
        state.latest_buyer_time = max(state.latest_buyer_time, time)
    elif time > state.latest_buyer_time:
        state.second_buyer_time = state.latest_buyer_time
        state.latest_buyer = user
        state.latest_buyer_time = time
    else:
        state.second_buyer_time = max(state.second_buyer_time, time)
