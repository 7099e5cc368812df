"""Decoding a fetch response in steps of bounded size."""

import random
import tracemalloc

import pytest
from aiokafka.errors import CorruptRecordException
from aiokafka.record.memory_records import MemoryRecords

from streams.kafka.record_reader import RecordReader
from streams.messages.record_batch import RecordBatch
from streams.serialization.event_parser import parse_batches
from tests.support.record_batches import CODEC_IDS, CONTROL_FLAG, TRANSACTIONAL_FLAG, encode_batch

MEGABYTE = b" " * 1_000_000
MAX_BYTES = 4_000_000


def iterate_records(reader, max_records=20_000):
    while not reader.is_exhausted:
        records, _ = reader.read_records(max_records, MAX_BYTES)
        assert len(records) <= max_records
        assert not records or reader.next_fetch_offset > records[-1].offset
        yield from records


def get_fields(record):
    return record.offset, record.timestamp, record.key, record.value


@pytest.mark.parametrize("codec", CODEC_IDS)
@pytest.mark.parametrize("fetch_offset", [0, 2500])
def test_records_match_reference_decoder(codec, fetch_offset):
    """Records span chunk boundaries, and the response ends with a partial batch."""
    rng = random.Random(0)
    values = [rng.randbytes(rng.randrange(700)) * 2 for _ in range(5000)]
    values[3000:3004] = [None, b"", rng.randbytes(200_000), MEGABYTE * 3]
    data = encode_batch(codec, values) + encode_batch(codec, [b"a", b"b"], base_offset=5000)
    batches = MemoryRecords(data)
    expected = [get_fields(record) for _ in range(2) for record in batches.next_batch()]

    reader = RecordReader(data + data[:100], fetch_offset, [])
    assert list(map(get_fields, iterate_records(reader, max_records=333))) == expected[fetch_offset:]
    assert reader.next_fetch_offset == 5002


@pytest.mark.parametrize("codec", ["gzip", "lz4", "zstd"])
def test_memory_is_independent_of_decompressed_size(codec):
    """One batch has 60 records of 1 MB, and one record of 60 MB."""
    data = encode_batch(codec, [*[MEGABYTE] * 60, [MEGABYTE] * 60, b"last"])
    tracemalloc.start()
    try:
        lengths = [len(record.value) for record in iterate_records(RecordReader(data, 0, []))]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert lengths == [*[1_000_000] * 60, 60_000_000, 4]
    assert peak_bytes < 25_000_000


@pytest.mark.parametrize("codec", CODEC_IDS)
def test_oversized_value_is_rejected_with_its_length(codec):
    data = encode_batch(codec, [b"first", [b"prefix", *[MEGABYTE] * 9]], base_offset=7, timestamp=1000)
    _, record = iterate_records(RecordReader(data, 0, []))
    assert (record.offset, record.timestamp, record.key) == (8, 1001, b"key")
    [rejection] = parse_batches(RecordBatch("purchases", "topic", 0, [record.value], [8], [1001])).rejections
    assert rejection.code == "over_limit"
    assert rejection.length == 9_000_006
    assert rejection.value == "prefix".ljust(65_536)


def test_value_after_oversized_key_is_intact():
    data = encode_batch("zstd", [b"value", None], key=MEGABYTE * 9)
    assert [record.value for record in iterate_records(RecordReader(data, 0, []))] == [b"value", None]


def test_aborted_records_and_control_batches_are_skipped():
    options = {"flags": TRANSACTIONAL_FLAG, "producer_id": 1}
    marker_options = {"flags": TRANSACTIONAL_FLAG | CONTROL_FLAG, "producer_id": 1}
    batches = [
        encode_batch("zstd", [b"aborted"], base_offset=0, **options),
        encode_batch("none", [b"other"], base_offset=1, **options | {"producer_id": 2}),
        encode_batch("none", [b""], base_offset=2, key=b"\0\0\0\0", **marker_options),
        encode_batch("zstd", [b"committed"], base_offset=3, **options),
        encode_batch("none", [b""], base_offset=4, key=b"\0\0\0\1", **marker_options),
    ]
    reader = RecordReader(b"".join(batches), 0, [(1, 0)])
    assert [record.value for record in iterate_records(reader)] == [b"other", b"committed"]
    assert reader.next_fetch_offset == 5


def test_invalid_checksum_raises():
    data = encode_batch("none", [b"value"]).replace(b"value", b"other")
    with pytest.raises(CorruptRecordException):
        RecordReader(data, 0, []).read_records(1, MAX_BYTES)
