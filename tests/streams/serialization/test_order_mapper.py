"""The mapping of a shop's own order format to events."""

from recommender.events import hash_order_id
from streams.common.mapping_settings import MappingSettings
from streams.serialization.event_parser import parse_batches
from streams.serialization.order_mapper import OrderMapper
from tests.support.orders import MAPPING_SETTINGS, make_order
from tests.support.pipeline_harness import make_batch, make_purchase


def test_orders_are_mapped_filtered_or_rejected():
    valid_order = make_order(7, [1, None, "b"])
    filtered_orders = [
        make_order(None, [1]),
        make_order(1.5, [1]),
        make_order("0", [1]),
        make_order(7, [1], "pending"),
    ]
    malformed_orders = [
        make_order(7, []),
        make_order(7, [1]) | {"created_at": None},
        make_order([7], [1]),
        make_purchase("A", "x") | {"status": "paid"},
        b"[]",
    ]
    batch = make_batch("orders", [valid_order, *filtered_orders, *malformed_orders])
    mapper = OrderMapper(MappingSettings(**MAPPING_SETTINGS, guest_ids="0"))
    events, rejections, filtered_count = parse_batches(batch, mapper=mapper)
    assert events.user_ids == ["7"]
    assert events.item_ids == ["1", "b"]
    assert filtered_count == 4
    first_words = [rejection.reason.split()[0] for rejection in rejections]
    assert first_words == ["user_path", "item_path", "time_path", "user_path", "Expected"]


def test_order_id_path_and_guest_email():
    orders = [
        make_order(7, [1], "refunded") | {"id": 1001},
        make_order(7, [2]),
        make_order("TILL@shop.test", [1]),
    ]
    mapper = OrderMapper(MappingSettings(**MAPPING_SETTINGS, order_id_path="id", guest_ids="Till@Shop.test"))
    events, _, filtered_count = parse_batches(make_batch("orders", orders), mapper=mapper)
    assert events.lines["order_hash"].tolist() == [hash_order_id("1001"), hash_order_id("1001"), 0]
    assert filtered_count == 1


def test_order_on_purchases_topic_is_rejected():
    assert len(parse_batches(make_batch("purchases", [make_order(7, [1])])).rejections) == 1
