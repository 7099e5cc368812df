"""Schemaless JSON preserves every value exactly, including integers beyond 64 bits."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recommender.json_codec import decode_json, encode_json
from streams.common.mapping_settings import MappingSettings
from streams.serialization.event_parser import parse_batches
from streams.serialization.order_mapper import OrderMapper
from tests.support.pipeline_harness import T0, make_batch

BOUNDARY_INTEGERS = st.sampled_from([2**63, -(2**63) - 1, 2**64 - 1, 2**64, 10**511])
FINITE_FLOATS = st.floats(allow_nan=False, allow_infinity=False)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | BOUNDARY_INTEGERS | FINITE_FLOATS,
    lambda values: st.lists(values | st.text()) | st.dictionaries(st.text(), values),
    max_leaves=8,
)


@given(JSON_VALUES)
def test_round_trip_is_exact(value):
    assert repr(decode_json(encode_json(value))) == repr(value)


@pytest.mark.parametrize(
    "long_id", [2**64, 10**30 + 1, 10**511 + 1], ids=["65 bits", "31 digits", "512 digits"]
)
def test_long_integers_are_exact(long_id):
    mapper = OrderMapper(MappingSettings(user_path="customer", item_path="items", time_path="time"))
    orders = make_batch("orders", [{"customer": long_id, "items": [long_id + 1], "time": T0, "extra": []}])
    events = parse_batches(orders, mapper=mapper).events
    assert events.user_ids == [str(long_id)]
    assert events.item_ids == [str(long_id + 1)]

    items = make_batch("items", [{"item_id": "mug", "attributes": {"serial": long_id, "brand": "x"}}])
    (change,) = parse_batches(items).events.item_changes
    assert change.fields == {"attributes.brand": '"x"', "attributes.serial": str(long_id)}
