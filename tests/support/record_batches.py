"""Encode Kafka record batches incrementally, so that a test can build one that decompresses to gigabytes."""

import asyncio
import struct
import zlib
from compression import zstd

import cramjam
from aiokafka.client import AIOKafkaClient
from aiokafka.codec import snappy_encode
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.util import calc_crc32c, encode_varint

from streams.messages.timestamps import get_wall_time_ms

CODEC_IDS = {"none": 0, "gzip": 1, "snappy": 2, "raw_snappy": 2, "lz4": 3, "checksummed_lz4": 3, "zstd": 4}
TRANSACTIONAL_FLAG = 0x10
CONTROL_FLAG = 0x20


def encode_batch(codec, values, *, base_offset=0, key=b"key", flags=0, producer_id=-1, timestamp=None):
    """Return a batch of `values`. Each is bytes, None, or a list of the parts of one value."""
    timestamp = timestamp or get_wall_time_ms()
    parts = (part for index, value in enumerate(values) for part in _encode_record(index, key, value))
    attributes = CODEC_IDS[codec] | flags
    fields = (attributes, len(values) - 1, timestamp, timestamp + len(values) - 1, producer_id, -1, -1)
    body = struct.pack(">hiqqqhii", *fields, len(values)) + _compress_parts(codec, parts)
    return struct.pack(">qiibI", base_offset, len(body) + 9, -1, 2, calc_crc32c(body)) + body


def produce_batches(kafka, topic, batches):
    """Append the encoded `batches` to partition 0 of `topic`, on the single broker at `kafka`."""

    async def send_requests():
        client = AIOKafkaClient(bootstrap_servers=kafka)
        try:
            await client.bootstrap()
            for batch in batches:
                request = ProduceRequest(
                    transactional_id=None, required_acks=1, timeout=60_000, topics=[(topic, [(0, batch)])]
                )
                response = await client.send(client.get_random_node(), request)
                [(_, [(_, error_code, *_)])] = response.topics
                assert error_code == 0, response
        finally:
            await client.close()

    asyncio.run(send_requests())


def _encode_varint(value):
    encoded = bytearray()
    encode_varint(value, encoded.append)
    return bytes(encoded)


def _encode_record(index, key, value):
    """Return the parts of a record whose timestamp delta and offset delta are both `index`."""
    value_parts = [value or b""] if not isinstance(value, list) else value
    value_length = sum(map(len, value_parts))
    prefix = b"\0" + _encode_varint(index) * 2 + _encode_varint(len(key)) + key
    prefix += _encode_varint(-1 if value is None else value_length)
    return [_encode_varint(len(prefix) + value_length + 1) + prefix, *value_parts, b"\0"]


def _compress_parts(codec, parts):
    if codec == "none":
        return b"".join(parts)
    if codec.endswith("snappy"):
        return bytes(snappy_encode(b"".join(parts), xerial_compatible=codec == "snappy"))
    if codec.endswith("lz4"):
        compressor = cramjam.lz4.Compressor(level=1, content_checksum=codec != "lz4", block_linked=False)
        for part in parts:
            compressor.compress(part)
        return bytes(compressor.finish())
    compressor = zstd.ZstdCompressor(1) if codec == "zstd" else zlib.compressobj(1, wbits=31)
    return b"".join(map(compressor.compress, parts)) + compressor.flush()
