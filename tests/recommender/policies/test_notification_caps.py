"""Default caps, their window, and their allocation."""

from recommender.events import DAY, HOUR
from recommender.notification_settings import NotificationSettings
from recommender.policies.notification_caps import (
    HistogramBin,
    add_count,
    allocate_caps,
    compute_bucket,
    compute_caps,
    count_recent,
)


def test_default_caps_follow_user_count():
    assert compute_caps(NotificationSettings(), 10) == (100, 500)
    assert compute_caps(NotificationSettings(), 100_000) == (5000, 20_000)
    assert compute_caps(NotificationSettings(notify_item_cap=3, notify_total_cap=7), 100_000) == (3, 7)


def test_count_expires_after_full_day():
    counts = add_count(add_count([], 2, HOUR - 1), 3, HOUR - 1)
    assert count_recent(counts, HOUR - 1 + DAY) == 5
    assert count_recent(counts, HOUR + DAY) == 0
    assert add_count(counts, 1, HOUR + DAY) == [(25, 1)]


def test_strongest_candidates_get_allowances():
    candidates = [("a", 1.0), ("a", 3.0), ("b", 0.0), ("b", 2.0), ("c", 9.0)]
    competitors = [HistogramBin("a", compute_bucket(2.5), 40)]
    withholding_caps = allocate_caps(candidates, competitors, {"a": 2, "b": 2, "c": -1}, 3)
    assert withholding_caps == ["item_cap", None, "total_cap", None, "item_cap"]
