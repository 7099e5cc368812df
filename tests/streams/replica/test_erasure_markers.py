"""`ErasureMarkers` behaves like a dict, in a fraction of the memory."""

import random
import tracemalloc

from streams.replica.erasure_markers import ErasureMarkers


def test_markers_match_dict():
    generator = random.Random(0)
    user_hashes = [generator.randbytes(16) for _ in range(2000)]
    markers = ErasureMarkers()
    expected = {}
    for erasure_time in range(10_000):
        user_hash = generator.choice(user_hashes)
        if generator.random() < 0.6:
            markers[user_hash] = erasure_time
            expected[user_hash] = erasure_time
        else:
            assert markers.pop(user_hash, None) == expected.pop(user_hash, None)
        assert len(markers) == len(expected)


def test_marker_takes_under_32_bytes():
    generator = random.Random(0)
    tracemalloc.start()
    markers = ErasureMarkers()
    for erasure_time in range(10_000):
        markers[generator.randbytes(16)] = erasure_time
    byte_count, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert byte_count < 32 * len(markers)
