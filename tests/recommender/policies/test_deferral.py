"""The deferral policy, on an injected clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from recommender.policies.deferral import DeferralPolicy


def create_policy(user_count):
    """Return a policy for `user_count` users, and its clock, whose `seconds` the test sets."""
    clock = SimpleNamespace(seconds=0.0)
    policy = DeferralPolicy(lambda: clock.seconds)
    policy.set_user_count(user_count)
    return policy, clock


def change_last_items(policy, users, *, is_flushing):
    """Offer `policy` a minor change for each of `users`, and return the mask of those that it defers."""
    before = np.tile(np.arange(10), (len(users), 1))
    after = np.where(before == 9, 10, before)
    return policy.defer_minor_changes(
        users, np.ones(len(users), bool), before, after, is_flushing=is_flushing
    )


def test_flush_limit_allows_burst_then_hourly_flush():
    """With 100,000 users and an idle period every 60 s, flushes start at minutes 0 to 4, 60, 120 and 180."""
    users = np.arange(100_000)
    policy, clock = create_policy(len(users))
    flush_minutes = []
    for minute in range(190):
        clock.seconds = minute * 60
        assert not policy.try_start_flush(is_idle=False)
        if policy.try_start_flush(is_idle=True):
            policy.record_published(users)
            assert not change_last_items(policy, users, is_flushing=True).any()
            flush_minutes.append(minute)
            assert policy.try_start_flush(is_idle=True), "a flush lasts until the next event"
    assert flush_minutes == pytest.approx([0, 1, 2, 3, 4, 60, 120, 180], abs=1)


def test_minor_change_is_deferred_for_an_hour():
    users = np.arange(2)
    policy, clock = create_policy(len(users))
    policy.record_published(users[:1])  # User 1 has no list yet.
    clock.seconds = 3599
    assert change_last_items(policy, users, is_flushing=False).tolist() == [True, False]
    assert policy.pop_deferred_users().tolist() == [0]
    clock.seconds = 3600
    assert not change_last_items(policy, users, is_flushing=False).any()
