"""Timing of a call, and repeated measurement of several implementations."""

import time
from collections.abc import Callable, Mapping
from statistics import median


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the elapsed seconds of one call of `function`, including freeing its result."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_interleaved(run_count: int, measurements: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Call each of `measurements` `run_count` times, and return the median of its results, by name.

    The calls are made in round-robin order, so that background load affects all measurements alike.
    """
    samples: dict[str, list[float]] = {name: [] for name in measurements}
    for _ in range(run_count):
        for name, measure in measurements.items():
            samples[name].append(measure())
    return {name: median(values) for name, values in samples.items()}
