"""The test suite. It mirrors the source packages, and tests that need a Kafka broker are in `integration`."""

import os

import pytest

pytest.register_assert_rewrite("tests.support.cluster", "tests.support.engines", "tests.faults")

os.environ["CHECK_KERNEL_TYPES"] = "1"  # Read when the kernels are imported, in subprocesses too.
