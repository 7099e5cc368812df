"""The grouping of fetched batches into deliveries."""

from streams.kafka.cursors import Cursor, FetchedBatch, group_into_deliveries


def make_fetched_batch(topic, partition, value_bytes=10, is_lagging=False):
    values = [b"x" * value_bytes, None]
    cursor = Cursor("purchases", 0, "")
    return FetchedBatch("purchases", topic, partition, values, is_lagging=is_lagging, cursor=cursor)


def test_small_current_batches_are_grouped_by_topic():
    """A batch that is lagging, large, or one of several for its partition is delivered on its own."""
    batches = [
        make_fetched_batch("a", 0),
        make_fetched_batch("b", 0),
        make_fetched_batch("a", 1, is_lagging=True),
        make_fetched_batch("a", 2),
        make_fetched_batch("a", 3, is_lagging=True),
        make_fetched_batch("a", 3),
        make_fetched_batch("a", 4, value_bytes=4_000_000),
    ]
    deliveries = group_into_deliveries(batches)
    batch_indexes = [[batches.index(batch) for batch in delivery.batches] for delivery in deliveries]
    assert batch_indexes == [[2], [4], [5], [6], [0, 3], [1]]
