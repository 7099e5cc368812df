"""A shop's own nested order format, and the mapping settings that read it."""

from streams.messages.timestamps import format_time
from tests.support.pipeline_harness import T0

MAPPING_SETTINGS = {
    "user_path": "customer.id",
    "item_path": "line_items[].product_id",
    "time_path": "created_at",
    "order_filter": "status == 'paid' || status == 'shipped'",
    "refund_filter": "status == 'refunded'",
}
MAPPING_FLAGS = [
    argument
    for name, expression in MAPPING_SETTINGS.items()
    for argument in (f"--{name.replace('_', '-')}", expression)
]


def make_order(user_id, item_ids, status="paid", at=T0):
    """Return an order of `item_ids` created at Unix second `at`. A `user_id` of None is a guest."""
    return {
        "customer": user_id and {"id": user_id},
        "line_items": [{"product_id": item_id, "quantity": 1} for item_id in item_ids],
        "status": status,
        "created_at": format_time(at * 1000),
    }
