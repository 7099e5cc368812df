"""Decompress the records of a Kafka batch incrementally, so that memory does not depend on their size."""

import gzip
import io
import struct
from collections.abc import Callable, Iterator
from compression import zstd

from aiokafka.codec import lz4_decode, snappy_decode
from aiokafka.errors import UnsupportedCodecError

CHUNK_BYTES = 2**20

_LZ4_FLAGS_INDEX = 4
_LZ4_INDEPENDENT_BLOCKS_FLAG = 0x20
_LZ4_BLOCK_CHECKSUM_FLAG = 0x10
_LZ4_CONTENT_SIZE_FLAG = 0x08
_LZ4_BLOCK_SIZE_MASK = 0x7FFFFFFF
_LZ4_MAX_RATIO = 255
_LZ4_64_KB_DESCRIPTOR = 0x40
# Headers of frames that have independent blocks and no optional fields, by maximum block size.
_LZ4_64_KB_HEADER = bytes.fromhex("04224d18604082")
_LZ4_4_MB_HEADER = bytes.fromhex("04224d18607073")
_LZ4_END_MARK = bytes(4)
_LZ4_BLOCK_PREFIX = struct.Struct("<I")


def decompress_chunks(codec: int, payload: bytes) -> Iterator[bytes]:
    """Yield the decompressed `payload` in chunks of up to `CHUNK_BYTES`, or of one LZ4 block (4 MB).

    `codec` is the compression type in the attributes of the batch.
    """
    if codec not in _DECOMPRESSORS:
        raise UnsupportedCodecError(f"Unknown compression codec {codec}")
    return _DECOMPRESSORS[codec](payload)


def _decompress_gzip(payload: bytes) -> Iterator[bytes]:
    with gzip.GzipFile(fileobj=io.BytesIO(payload)) as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _decompress_snappy(payload: bytes) -> Iterator[bytes]:
    """Raw Snappy has no incremental decoder, but the format cannot expand `payload` over 22 times."""
    output = memoryview(snappy_decode(payload))
    for start in range(0, len(output), CHUNK_BYTES):
        yield bytes(output[start : start + CHUNK_BYTES])


def _decompress_lz4(payload: bytes) -> Iterator[bytes]:
    """The decoder takes only whole frames, so each block of `payload` is wrapped in a frame of its own."""
    flags = payload[_LZ4_FLAGS_INDEX]
    # Kafka refuses a frame with dependent blocks.
    if len(payload) * _LZ4_MAX_RATIO <= CHUNK_BYTES or not flags & _LZ4_INDEPENDENT_BLOCKS_FLAG:
        yield bytes(lz4_decode(payload))
        return
    has_small_blocks = payload[_LZ4_FLAGS_INDEX + 1] == _LZ4_64_KB_DESCRIPTOR
    header = _LZ4_64_KB_HEADER if has_small_blocks else _LZ4_4_MB_HEADER
    checksum_bytes = 4 if flags & _LZ4_BLOCK_CHECKSUM_FLAG else 0
    start = len(header) + (8 if flags & _LZ4_CONTENT_SIZE_FLAG else 0)
    while block_prefix := _LZ4_BLOCK_PREFIX.unpack_from(payload, start)[0]:
        stop = start + _LZ4_BLOCK_PREFIX.size + (block_prefix & _LZ4_BLOCK_SIZE_MASK)
        yield bytes(lz4_decode(header + payload[start:stop] + _LZ4_END_MARK))
        start = stop + checksum_bytes


def _decompress_zstd(payload: bytes) -> Iterator[bytes]:
    while payload:  # one frame in each iteration
        decompressor = zstd.ZstdDecompressor()
        yield decompressor.decompress(payload, CHUNK_BYTES)
        while not decompressor.eof and not decompressor.needs_input:
            yield decompressor.decompress(b"", CHUNK_BYTES)
        payload = decompressor.unused_data


_DECOMPRESSORS: dict[int, Callable[[bytes], Iterator[bytes]]] = {
    1: _decompress_gzip,
    2: _decompress_snappy,
    3: _decompress_lz4,
    4: _decompress_zstd,
}
