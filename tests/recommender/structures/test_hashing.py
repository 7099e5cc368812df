"""The compiled SipHash-1-3, against Python's."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from recommender.structures.hashing import siphash


@numba.njit
def call_siphash(key, text, start, end):
    return siphash(key, text, start, end)


@pytest.mark.skipif(sys.hash_info.algorithm != "siphash13", reason="this Python does not use SipHash-1-3")
def test_siphash_matches_python_hash():
    """With PYTHONHASHSEED=0, Python's key is all zeros."""
    text = bytes(range(100, 140))
    lengths = range(1, 40)
    script = f"print(*(hash({text}[1 : 1 + length]) for length in {lengths}))"
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": "0"})

    key = np.zeros(2, np.uint64)
    hashes = [call_siphash(key, np.frombuffer(text, np.uint8), 1, 1 + length) for length in lengths]
    assert hashes == list(map(int, output.split()))
