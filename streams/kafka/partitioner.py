"""The default partitioner of Kafka's Java client, MurmurHash2, vectorized over many keys."""

import numpy as np

from recommender.native.arrays import Array

_SEED = np.uint32(0x9747B28C)
_MULTIPLIER = np.uint32(0x5BD1E995)
_BYTES_PER_WORD = 4


def compute_partitions(keys: list[bytes], partition_count: int) -> Array:
    """Return the partition of each of `keys` in a topic with `partition_count` partitions."""
    key_count = len(keys)
    lengths = np.fromiter(map(len, keys), np.uint32, key_count)
    full_word_counts = lengths // _BYTES_PER_WORD
    # One row for each key, zero-padded to the longest key's full words plus one partial word.
    column_count = int(full_word_counts.max(initial=0)) + 1
    padded_keys = np.array(keys, f"S{_BYTES_PER_WORD * column_count}")
    words = padded_keys.view("<u4").reshape(key_count, column_count)

    mixed_words = words * _MULTIPLIER
    mixed_words = (mixed_words ^ (mixed_words >> 24)) * _MULTIPLIER
    hashes = _SEED ^ lengths
    for column in range(column_count - 1):
        hashes = np.where(column < full_word_counts, (hashes * _MULTIPLIER) ^ mixed_words[:, column], hashes)

    partial_words = words[np.arange(key_count), full_word_counts]
    hashes = np.where(lengths % _BYTES_PER_WORD, (hashes ^ partial_words) * _MULTIPLIER, hashes)

    hashes = (hashes ^ (hashes >> 13)) * _MULTIPLIER
    final_hashes = hashes ^ (hashes >> 15)
    partitions: Array = (final_hashes & 0x7FFFFFFF) % partition_count
    return partitions
