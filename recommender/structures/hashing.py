"""CRC-32 and SipHash of byte ranges, for kernels."""

import zlib

import numpy as np

from recommender.native.arrays import Array
from recommender.native.jit import int64, jit_inline

_CRC_MASK = 2**32 - 1
_CRC_TABLE = np.array([zlib.crc32(bytes([byte]), _CRC_MASK) ^ _CRC_MASK for byte in range(256)], np.int64)

_SIP_INITIAL_STATE = np.frombuffer(b"somepseudorandomlygeneratedbytes", ">u8").astype(np.uint64)
_SIP_WORD_BYTES = 8
_SIP_FINALIZATION_ROUNDS = 3

_SipState = tuple[np.uint64, np.uint64, np.uint64, np.uint64]


@jit_inline
def crc32(text: Array, start: int, end: int) -> int:
    """Return `zlib.crc32(text[start:end])`, which is the same in every process."""
    crc = int64(_CRC_MASK)
    for index in range(start, end):
        crc = _CRC_TABLE[(crc ^ text[index]) & 0xFF] ^ (crc >> 8)
    return crc ^ _CRC_MASK


@jit_inline
def siphash(key: Array, text: Array, start: int, end: int) -> int:
    """Return the SipHash-1-3 of `text[start:end]` under `key`, which is two uint64 values.

    As in Python's dicts, a secret key prevents a client from choosing ids that collide.
    """
    v0 = _SIP_INITIAL_STATE[0] ^ key[0]
    v1 = _SIP_INITIAL_STATE[1] ^ key[1]
    v2 = _SIP_INITIAL_STATE[2] ^ key[0]
    v3 = _SIP_INITIAL_STATE[3] ^ key[1]
    for word_start in range(start, end + 1, _SIP_WORD_BYTES):
        word_end = word_start + _SIP_WORD_BYTES
        # The top byte of the last word is the length.
        word = np.uint64(end - start) << np.uint64(56) if word_end > end else np.uint64(0)
        for index in range(word_start, min(word_end, end)):
            word |= np.uint64(text[index]) << np.uint64(8 * (index - word_start))
        v0, v1, v2, v3 = _apply_sip_round(v0, v1, v2, v3 ^ word)
        v0 ^= word
    v2 ^= np.uint64(0xFF)
    for _ in range(_SIP_FINALIZATION_ROUNDS):
        v0, v1, v2, v3 = _apply_sip_round(v0, v1, v2, v3)
    return int64(v0 ^ v1 ^ v2 ^ v3)


@jit_inline
def _apply_sip_round(v0: np.uint64, v1: np.uint64, v2: np.uint64, v3: np.uint64) -> _SipState:
    v0 = v0 + v1
    v2 = v2 + v3
    v1 = _rotate_left(v1, np.uint64(13)) ^ v0
    v3 = _rotate_left(v3, np.uint64(16)) ^ v2
    v0 = _rotate_left(v0, np.uint64(32))
    v0 = v0 + v3
    v2 = v2 + v1
    v1 = _rotate_left(v1, np.uint64(17)) ^ v2
    v2 = _rotate_left(v2, np.uint64(32))
    v3 = _rotate_left(v3, np.uint64(21)) ^ v0
    return v0, v1, v2, v3


@jit_inline
def _rotate_left(word: np.uint64, bit_count: np.uint64) -> np.uint64:
    return (word << bit_count) | (word >> (np.uint64(64) - bit_count))
