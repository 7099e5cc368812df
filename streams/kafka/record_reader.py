"""Decode one partition's fetch response in steps of bounded size.

Kafka's fetch limits count compressed bytes, and aiokafka decompresses a whole batch at once. One batch, or
even one record, can decompress to gigabytes.
"""

import struct
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple, Self

from aiokafka.errors import CorruptRecordException
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import DefaultRecordBatch
from aiokafka.record.memory_records import MemoryRecords

from streams.kafka.decompression import CHUNK_BYTES, decompress_chunks
from streams.messages.schemas import MAX_RECORD_BYTES, MAX_REJECTED_VALUE_BYTES

# A larger record is decoded field by field, and a larger key or value is truncated.
_MAX_BUFFERED_RECORD_BYTES = 4 * MAX_RECORD_BYTES

# The layout of a batch header, in bytes.
_LENGTH_INDEX = 8
_LENGTH_END = 12
_MAGIC_INDEX = 16
_CODEC_INDEX = 22
_RECORD_COUNT_INDEX = 57
_HEADER_BYTES = 61

_CODEC_MASK = 0x07
_CURRENT_MAGIC = 2
_LOG_APPEND_TIME = 1
_MAX_VARINT_BYTES = 10
_INT32 = struct.Struct(">i")

# Decoded records, and the number of decompressed bytes that the step consumed.
_Step = tuple[list[Any], int]


class TruncatedValue(bytes):
    """The first bytes of a value that is too large to buffer.

    `len` returns the length of the whole value, so the parser rejects it like any other oversized value.
    """

    full_length: int

    def __new__(cls, prefix: bytes, full_length: int) -> Self:
        value = super().__new__(cls, prefix)
        value.full_length = full_length
        return value

    def __len__(self) -> int:
        return self.full_length


class _LargeRecord(NamedTuple):
    """The attributes of aiokafka's records, for one of over `_MAX_BUFFERED_RECORD_BYTES`."""

    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: tuple[()] = ()  # They are discarded.


class RecordReader:
    """Reads the committed records from `fetch_offset` on in `data`, the batches of one partition.

    `aborted_transactions` are pairs of a producer id and a first offset, in offset order.
    """

    def __init__(
        self, data: bytes, fetch_offset: int, aborted_transactions: Iterable[tuple[int, int]]
    ) -> None:
        self.next_fetch_offset = fetch_offset  # aiokafka copies this to the consumer's position.
        self.is_exhausted = False
        self._steps = _decode_batches(data, deque(aborted_transactions))
        self._unread_records: list[Any] = []
        self._decoded_offset = fetch_offset  # the offset after the last decoded record or batch

    def read_records(self, max_records: int, max_bytes: int) -> tuple[list[Any], int]:
        """Return up to `max_records` records, and the number of bytes decoded for them.

        Decoding stops after the step that reaches `max_bytes`. The list can be empty before `is_exhausted`.
        """
        records = self._unread_records
        byte_count = 0
        while len(records) < max_records and byte_count < max_bytes:
            step = next(self._steps, None)
            if step is None:
                self.is_exhausted = True
                break
            new_records, step_bytes, end_offset = step
            # A fetch returns whole batches, so the first can start before the requested offset.
            if new_records and new_records[0].offset < self._decoded_offset:
                new_records = [record for record in new_records if record.offset >= self._decoded_offset]
            records += new_records
            byte_count += step_bytes
            if end_offset > self._decoded_offset:
                self._decoded_offset = end_offset
        self._unread_records = records[max_records:]
        del records[max_records:]
        self.next_fetch_offset = records[-1].offset + 1 if self._unread_records else self._decoded_offset
        return records, byte_count


def _decode_batches(
    data: bytes, aborted_transactions: deque[tuple[int, int]]
) -> Iterator[tuple[list[Any], int, int]]:
    """Yield the fields of each `_Step` through `data`, and the offset that it reaches (0 for no progress)."""
    aborted_producer_ids: set[int] = set()
    batches = MemoryRecords(data)
    stop = 0
    while batches.has_next():
        batch = batches.next_batch()
        start = stop
        stop += _LENGTH_END + _INT32.unpack_from(data, start + _LENGTH_INDEX)[0]
        if not batch.validate_crc():
            raise CorruptRecordException(f"Invalid CRC in the batch before offset {batch.next_offset}")
        if data[start + _MAGIC_INDEX] < _CURRENT_MAGIC:  # Kafka 4 no longer accepts this format.
            yield list(batch), CHUNK_BYTES, batch.next_offset
            continue

        while aborted_transactions and aborted_transactions[0][1] <= batch.base_offset:
            aborted_producer_ids.add(aborted_transactions.popleft()[0])
        if batch.is_control_batch:
            if any(ControlRecord.parse(record.key) == ABORT_MARKER for record in batch):
                aborted_producer_ids.discard(batch.producer_id)
            yield [], 0, batch.next_offset
        elif aborted_producer_ids and batch.is_transactional and batch.producer_id in aborted_producer_ids:
            yield [], 0, batch.next_offset
        elif not data[start + _CODEC_INDEX] & _CODEC_MASK:
            yield list(batch), stop - start, batch.next_offset
        else:
            for records, byte_count in _CompressedBatch(batch, data[start:stop]).decode_records():
                yield records, byte_count, records[-1].offset + 1 if records else 0
            yield [], 0, batch.next_offset  # Compaction may have removed the last records.


class _CompressedBatch:
    """Decodes `data`, the bytes of aiokafka's compressed `batch`."""

    def __init__(self, batch: Any, data: bytes) -> None:
        self._batch = batch
        self._header = bytearray(data[:_HEADER_BYTES])
        self._header[_CODEC_INDEX] &= ~_CODEC_MASK
        self._chunks = decompress_chunks(data[_CODEC_INDEX] & _CODEC_MASK, data[_HEADER_BYTES:])
        self._buffer = bytearray()  # decompressed, and not yet decoded
        self._consumed_bytes = 0

    def decode_records(self) -> Iterator[_Step]:
        """Yield the records of the batch, about `CHUNK_BYTES` in each step."""
        remaining_count = _INT32.unpack_from(self._header, _RECORD_COUNT_INDEX)[0]
        while remaining_count > 0:
            if not self._fill_buffer(CHUNK_BYTES):  # Most batches end in their first step.
                yield self._decode_buffer(len(self._buffer), remaining_count)
                return
            length, start = _decode_varint(self._buffer, 0)
            if length > _MAX_BUFFERED_RECORD_BYTES:
                yield from self._decode_large_record()
                remaining_count -= 1
            else:
                self._require_bytes(start + length)
                byte_count, record_count = _measure_whole_records(self._buffer, start + length)
                yield self._decode_buffer(byte_count, record_count)
                remaining_count -= record_count

    def _decode_buffer(self, byte_count: int, record_count: int) -> _Step:
        """Pass the first `byte_count` buffered bytes to aiokafka's decoder, as an uncompressed batch."""
        _INT32.pack_into(self._header, _LENGTH_INDEX, _HEADER_BYTES - _LENGTH_END + byte_count)
        _INT32.pack_into(self._header, _RECORD_COUNT_INDEX, record_count)
        data = b"".join((self._header, memoryview(self._buffer)[:byte_count]))
        self._consume_bytes(byte_count)
        return list(DefaultRecordBatch(data)), byte_count

    def _decode_large_record(self) -> Iterator[_Step]:
        length = self._read_varint()
        record_end = self._consumed_bytes + length
        yield from self._skip_bytes(1)  # the attributes
        timestamp = self._batch.first_timestamp + self._read_varint()
        if self._batch.timestamp_type == _LOG_APPEND_TIME:
            timestamp = self._batch.max_timestamp
        offset = self._batch.base_offset + self._read_varint()
        key = yield from self._read_field()
        value = yield from self._read_field()
        yield from self._skip_bytes(record_end - self._consumed_bytes)
        yield [_LargeRecord(offset, timestamp, key, value)], 0

    def _read_field(self) -> Generator[_Step, None, bytes | None]:
        """Consume a key or a value, and return it."""
        length = self._read_varint()
        if length < 0:
            return None
        retained_bytes = length if length <= _MAX_BUFFERED_RECORD_BYTES else MAX_REJECTED_VALUE_BYTES
        self._require_bytes(retained_bytes)
        prefix = bytes(self._buffer[:retained_bytes])
        yield from self._skip_bytes(length)
        return prefix if retained_bytes == length else TruncatedValue(prefix, length)

    def _read_varint(self) -> int:
        self._fill_buffer(_MAX_VARINT_BYTES)
        value, byte_count = _decode_varint(self._buffer, 0)
        self._consume_bytes(byte_count)
        return value

    def _skip_bytes(self, byte_count: int) -> Iterator[_Step]:
        """Discard `byte_count` bytes in steps without records, between which the consumer can heartbeat."""
        while byte_count > 0:
            self._require_bytes(1)
            step_bytes = min(byte_count, len(self._buffer))
            self._consume_bytes(step_bytes)
            byte_count -= step_bytes
            yield [], step_bytes

    def _consume_bytes(self, byte_count: int) -> None:
        del self._buffer[:byte_count]
        self._consumed_bytes += byte_count

    def _fill_buffer(self, byte_count: int) -> bool:
        """Decompress until the buffer has `byte_count` bytes. Return False if the batch ends before that."""
        while len(self._buffer) < byte_count:
            chunk = next(self._chunks, None)
            if chunk is None:
                return False
            self._buffer += chunk
        return True

    def _require_bytes(self, byte_count: int) -> None:
        if not self._fill_buffer(byte_count):
            raise CorruptRecordException(f"The batch at offset {self._batch.base_offset} is truncated")


def _measure_whole_records(buffer: bytearray, first_record_end: int) -> tuple[int, int]:
    """Return the byte count and the number of the complete records at the start of `buffer`."""
    end = first_record_end
    record_count = 1
    buffer_length = len(buffer)
    while end + _MAX_VARINT_BYTES <= buffer_length:
        length, start = _decode_varint(buffer, end)
        if length < 0 or start + length > buffer_length:
            break
        end = start + length
        record_count += 1
    return end, record_count


def _decode_varint(buffer: bytearray, index: int) -> tuple[int, int]:
    """Return the zigzag varint at `index` of `buffer`, and the index after it."""
    value = 0
    shift = 0
    while (byte := buffer[index]) & 0x80:
        value |= (byte & 0x7F) << shift
        shift += 7
        index += 1
    value |= byte << shift
    return (value >> 1) ^ -(value & 1), index + 1
