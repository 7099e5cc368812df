"""The vectorised murmur2 partitioner."""

import random

from aiokafka.partitioner import murmur2

from streams.kafka.partitioner import compute_partitions


def test_partitions_match_reference_murmur2():
    """Keys may be empty or long, and may end in zero bytes."""
    partition_count = 1009
    rng = random.Random(0)
    random_keys = [rng.randbytes(rng.randrange(40)) + bytes(rng.randrange(3)) for _ in range(2000)]
    for keys in (random_keys, [b""], [b"abcd"], [b"x" * 2048, b"y"], []):
        expected = [(murmur2(key) & 0x7FFFFFFF) % partition_count for key in keys]
        assert compute_partitions(keys, partition_count).tolist() == expected
