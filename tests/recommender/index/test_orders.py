"""Sales and returned items, as they follow from purchases, refunds and cancellations in any order."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recommender import Settings
from recommender.api.factory import create_ranker
from recommender.events import WHOLE_ORDER, Erasure, Events, EventType, hash_order_id
from recommender.index.index import Index
from recommender.index.interactions import HASH_BITS
from store.tables.encoding import decode_interactions, encode_interactions

T0_MS = 1_700_000_000_000


def make_line(event_type, offset_ms, quantity=0, order="", item="mug", user="ann", lead_ms=0):
    return (
        user,
        item,
        T0_MS + offset_ms,
        event_type,
        hash_order_id(order) if order else 0,
        quantity,
        lead_ms,
    )


def make_purchase(*arguments, **fields):
    return make_line(EventType.PURCHASE, *arguments, **fields)


def make_refund(*arguments, **fields):
    return make_line(EventType.REFUND, *arguments, **fields)


def make_cancellation(*arguments, **fields):
    return make_line(EventType.CANCELLATION, *arguments, **fields)


def apply_lines(index, lines):
    user_ids, item_ids, times, event_types, order_hashes, quantities, leads = zip(*lines, strict=True)
    events = Events.from_lines(user_ids, item_ids, np.array(times), np.array(event_types))
    events.lines["order_hash"] = np.array(order_hashes, np.uint64)
    events.lines["quantity"] = quantities
    events.lines["lead_ms"] = leads
    index.apply_events(events, T0_MS + 100_000)


def build_index(*batches, **settings):
    index = Index(Settings(**settings))
    for lines in batches:
        apply_lines(index, lines)
    return index


def get_outcome(index):
    """Return ann's sales as (item id, offset in ms), and the ids of her returned items."""
    (user,) = index.users.get_indexes(["ann"])
    sales = index.arrays.interactions.sales.get_list(user).tolist()
    returned_ids = {
        index.items.ids[item] for item in range(len(index.items)) if index.has_returned_item(user, item)
    }
    assert {item for _, item in sales} == set(index.get_owned_items(user).tolist())
    assert not index.arrays.item_marks.any()
    return sorted((index.items.ids[item], (key >> HASH_BITS) - T0_MS) for key, item in sales), returned_ids


# The lines, the offsets of the remaining sales of the mug, and whether it counts as returned.
CASES = {
    "partial return": ([make_purchase(0, 12), make_refund(5000, 1)], [0], False),
    "returns add up": ([make_purchase(0, 3), make_refund(5000, 1), make_refund(6000, 2)], [], True),
    "fractional units": ([make_purchase(0, 0.3), make_refund(5000, 0.1), make_refund(6000, 0.2)], [], True),
    "refund without quantity": ([make_purchase(0, 12), make_refund(5000)], [], True),
    "excess units": (
        [make_purchase(0, 2), make_purchase(2000, 5), make_purchase(3000, 2), make_refund(5000, 8)],
        [0],
        True,
    ),
    "unknown quantity": ([make_purchase(0), make_purchase(2000), make_refund(5000, 12)], [0], True),
    "refund without purchase": ([make_refund(5000, 1)], [], True),
    "bought again": ([make_purchase(0), make_refund(5000), make_purchase(6000)], [6000], False),
    "one order twice": ([make_purchase(0, 2, "A"), make_purchase(9250, 2, "A")], [0], False),
    "one order twice, refunded": (
        [make_purchase(0, 2, "A"), make_purchase(250, 2, "A"), make_refund(0, 2, "A")],
        [],
        True,
    ),
    "copy without order": ([make_purchase(0, 2, "A"), make_purchase(250), make_refund(5000)], [], True),
    "two orders at one time": (
        [make_purchase(0, 1, "A"), make_purchase(0, 1, "B"), make_cancellation(5000, 0, "A")],
        [0],
        False,
    ),
    "refund of the earlier order": (
        [make_purchase(0, 1, "A"), make_purchase(2000, 1, "B"), make_refund(1000, 0, "A")],
        [2000],
        False,
    ),
    "refund of another order": (
        [make_purchase(6000, 1, "A"), make_purchase(0, 1, "B"), make_refund(5000, 0, "Z")],
        [0, 6000],
        False,
    ),
    "order unknown to the purchase": ([make_purchase(0), make_refund(5000, 0, "A")], [], True),
    "one refund twice": (
        [make_purchase(0, 2, "A"), make_refund(5000, 1, "A"), make_refund(5250, 1, "A")],
        [0],
        False,
    ),
    "one refund twice, order unknown to the purchase": (
        [make_purchase(0, 2), make_refund(5000, 1, "A"), make_refund(5250, 1, "A")],
        [0],
        False,
    ),
    "refund copy without order": (
        [make_purchase(0, 2, "A"), make_refund(5000, 1), make_refund(5250, 1, "A")],
        [0],
        False,
    ),
    "bought again within a second": (
        [make_purchase(0), make_refund(1), make_purchase(2, 1, "B")],
        [2],
        False,
    ),
    "whole order": ([make_purchase(0, 2, "A"), make_refund(5000, 0, "A", WHOLE_ORDER)], [], True),
    "whole order cancelled": (
        [make_purchase(0, 2, "A"), make_cancellation(5000, 0, "A", WHOLE_ORDER)],
        [],
        False,
    ),
    "cancellation by time": ([make_purchase(0), make_purchase(2000), make_cancellation(2000)], [0], False),
    "cancellation without purchase": ([make_purchase(0), make_cancellation(2000)], [0], False),
    "sent again with quantities": (
        [make_purchase(0), make_refund(5000), make_purchase(0, 12, "A"), make_refund(5000, 1)],
        [0],
        False,
    ),
}


@pytest.mark.parametrize(("lines", "sale_offsets", "is_returned"), CASES.values(), ids=CASES)
def test_outcome_in_every_arrival_order(lines, sale_offsets, is_returned):
    expected = ([("mug", offset) for offset in sale_offsets], {"mug"} if is_returned else set())
    assert get_outcome(build_index(lines + lines)) == expected
    for order in permutations(lines):
        assert get_outcome(build_index(*([line] for line in order), lines)) == expected


_LINES = st.builds(
    make_line,
    st.sampled_from([EventType.PURCHASE, *EventType]),
    st.sampled_from([0, 250, 1000, 1001, 5000]),
    st.sampled_from([0, 1, 2, 5]),
    st.sampled_from(["", "A", "B"]),
    st.sampled_from(["mug", "tea"]),
)


@given(
    st.lists(_LINES | st.just(make_refund(900, 0, "A", WHOLE_ORDER)), min_size=1, max_size=14), st.randoms()
)
def test_outcome_is_independent_of_batches_and_storage(lines, random):
    index = build_index(lines)
    assert get_outcome(build_index(*([line] for line in random.sample(lines, len(lines))))) == get_outcome(
        index
    )

    stored_lines, lengths = index.get_interactions(np.array([0]))
    values = encode_interactions(stored_lines, lengths, np.arange(len(index.items)))
    assert decode_interactions(values).tolist() == stored_lines.tolist()


def test_one_purchase_restores_many_sales():
    """A large purchase that arrives late absorbs a refund that had taken 200 others."""
    index = build_index([*(make_purchase(offset, 1) for offset in range(200)), make_refund(9000, 200)])
    apply_lines(index, [make_purchase(0, user="bob")])
    apply_lines(index, [make_purchase(8000, 500)])
    assert get_outcome(index) == ([("mug", offset) for offset in [*range(200), 8000]], set())
    assert index.get_owned_items(1).tolist() == [0]


def test_erasure_covers_purchases_that_arrived_earlier():
    lines = [make_purchase(20_000, lead_ms=20_000), make_purchase(20_000, item="tea", lead_ms=18_000)]
    index = build_index(lines)
    index.apply_events(Events(erasures=[Erasure("ann", T0_MS + 1000)]))
    apply_lines(index, lines)
    assert get_outcome(index) == ([("tea", 20_000)], set())


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("ranker_name", ["blend", "paper", "trending"])
def test_returned_item_is_not_listed(ranker_name, repeats):
    index = Index(Settings(ranker=ranker_name, repeats=repeats))
    ranker = create_ranker(index)
    apply_lines(
        index,
        [make_purchase(0, item="tea", user=user) for user in ("ann", "bob", "cy")]
        + [make_purchase(1000, user="bob")],
    )

    def has_mug():
        rows = ranker.rank(index.users.get_indexes(["ann", "cy"])).items
        return (rows == index.items.get_indexes(["mug"])).any(axis=1).tolist()

    assert has_mug() == [True, True]
    revision = index.revision
    apply_lines(index, [make_refund(2000)])
    assert index.revision > revision
    assert has_mug() == [False, True]
    apply_lines(index, [make_purchase(3000)])
    assert has_mug() == [repeats, True]
