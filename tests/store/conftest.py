"""Fixtures for an empty store and its event log."""

import numpy as np
import pytest

from recommender.events import Events
from store.core.store import open_store
from store.event_log.log import EventLog
from store.event_log.reader import LogReader
from tests.support.pipeline_harness import T0


@pytest.fixture
async def store(redis_url, prefix):
    async with open_store(redis_url, prefix) as store:
        yield store


@pytest.fixture
def log(store):
    return EventLog(store)


@pytest.fixture
def reader(store):
    return LogReader(store, "test")


@pytest.fixture
def events():
    """One purchase at `T0`."""
    return Events.from_lines(["u"], ["i"], np.array([T0 * 1000]))
