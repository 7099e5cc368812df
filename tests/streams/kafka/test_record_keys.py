"""The keys and partition keys of produced events."""

from streams.kafka.record_keys import create_unique_records, extract_partition_keys


def test_equal_values_have_distinct_keys():
    records = create_unique_records([b"{}"] * 100) + create_unique_records([b"{}"] * 100)
    assert len({key for key, _, _ in records}) == 200


def test_partition_key_is_normalized_user_id():
    user_ids = [b'"Ann@Example.com"', b'"ann\\u0040example.com"', b'"Ann"', b"17", b'"17"']
    values = [b'{"item_id": "x", "user_id": %b}' % user_id for user_id in user_ids]
    expected_keys = [b"ann@example.com", b"ann@example.com", b"Ann", b"17", b"17"]
    assert extract_partition_keys("purchases", values) == expected_keys
    assert extract_partition_keys("items", values) == [b"x"] * 5


def test_invalid_value_has_empty_partition_key():
    values = [None, b"bad", b"[]", b'{"user_id": []}', b'{"user_id": "\xff"}', b'{"a":' + b"[" * 500_000]
    assert extract_partition_keys("purchases", values) == [b""] * len(values)
