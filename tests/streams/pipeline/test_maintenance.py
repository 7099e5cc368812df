"""A worker's memory follows its live users."""

import gc
import weakref

import pytest

from streams.pipeline import maintenance
from tests.support.pipeline_harness import DAY, T0, make_erasure, make_purchase, poll_until

DELETED_USER_IDS = [f"u{user}" for user in range(100)]


@pytest.fixture(autouse=True)
def disable_garbage_collection():
    """Workers call `gc.freeze`, so their first replica must be freed by reference counting alone."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("cause", ["erasure", "retention"])
async def test_deleted_users_are_freed(harness, ranker, cause, monkeypatch):
    monkeypatch.setattr(maintenance, "MIN_PURGED_USERS_FOR_RELOAD", 50)
    await harness.start(ranker=ranker, retention=5)
    await harness.send(*(make_purchase(user_id, "x", "y") for user_id in DELETED_USER_IDS))
    await harness.send(make_purchase("live", "x", at=T0 + 4 * DAY))
    old_index = weakref.ref(harness.pipeline.replica.index)
    if cause == "erasure":
        await harness.send(*(make_erasure(user_id, T0 + 60) for user_id in DELETED_USER_IDS))
    else:
        await harness.send(make_purchase("live", "x", at=T0 + 6 * DAY))
    await poll_until(lambda: old_index() is None, timeout=15)
    assert len(harness.pipeline.replica.index.users) == 1
    assert not harness.pipeline.maintenance.should_reload_replica()

    # A replayed purchase is still dropped, and a new one is stored.
    await harness.send(make_purchase("u0", "x"), make_purchase("u1", "y", at=T0 + 5 * DAY))
    assert await harness.inspect_user("u0") is None
    assert list(await harness.get_ratings("u1")) == ["y"]
    assert list(await harness.get_ratings("live")) == ["x"]
