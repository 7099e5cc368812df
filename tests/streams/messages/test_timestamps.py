"""Parsing and formatting of the timestamps in messages."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streams.messages.timestamps import format_time, parse_time
from tests.support.pipeline_harness import T0


@pytest.mark.parametrize(
    "timestamp",
    [
        "2023-11-14T22:13:20Z",
        "2023-11-14t22:13:20z",
        "2023-11-14T23:13:20+01:00",
        "2023-11-14 22:13:20",
        "2023-11-14T22:13:20.000000999Z",
        T0,
        float(T0),
        T0 * 1000,
        str(T0),
        f"{T0}.0",
        str(T0 * 1000),
    ],
)
def test_parse_time_accepts_every_format(timestamp):
    assert parse_time(timestamp) == T0 * 1000


@given(st.integers(10**11, 4 * 10**12))
def test_every_format_preserves_milliseconds(time_ms):
    assert parse_time(format_time(time_ms)) == time_ms
    assert parse_time(time_ms) == time_ms
    assert parse_time(time_ms / 1000) == time_ms
