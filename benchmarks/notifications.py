"""The conversion rate of notifications in a replay: python -m benchmarks.notifications LOG"""

import argparse
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.logs import read_log
from recommender import Settings
from recommender.evaluation.history import History
from recommender.evaluation.replayer import Replayer, group_indexes_by_key
from recommender.events import DAY
from recommender.native.arrays import Array
from recommender.notification_settings import NotificationSettings
from recommender.policies.deferral import compute_added_mask
from recommender.policies.notification_caps import (
    HourlyCounts,
    add_count,
    allocate_caps,
    compute_caps,
    count_recent,
)
from recommender.policies.notifications import (
    NotificationCandidates,
    NotificationHistory,
    find_notification_candidates,
    try_extend_history,
)
from recommender.structures.vocabulary import UNKNOWN

_CONVERSION_WINDOW = 7 * DAY


class Notification(NamedTuple):
    """A simulated notification, with a user index and an item index."""

    user: int
    item: int
    time: int  # Unix milliseconds


class _Notifier:
    """A recorder of the notifications that `settings` allows."""

    def __init__(self, settings: NotificationSettings) -> None:
        self._settings = settings
        self._histories: dict[int, NotificationHistory] = defaultdict(list)
        self._item_counts: dict[str, HourlyCounts] = defaultdict(list)
        self._total_counts: HourlyCounts = []
        self.notifications: list[Notification] = []

    def notify_strongest(
        self, users: Array, candidates: NotificationCandidates, user_count: int, time: int
    ) -> list[int]:
        """Notify `users` of their strongest `candidates` within the caps. Return the notified users."""
        best_by_user: dict[int, tuple[str, float]] = {}
        for index in np.argsort(-candidates.strengths, kind="stable"):
            user = int(users[candidates.rows[index]])
            item_id = str(candidates.items[index])
            if try_extend_history(self._histories[user], item_id, time, self._settings):
                best_by_user.setdefault(user, (item_id, float(candidates.strengths[index])))
        caps = compute_caps(self._settings, user_count)
        item_allowances = {
            item_id: caps.item_cap - count_recent(self._item_counts[item_id], time)
            for item_id, _ in best_by_user.values()
        }
        total_allowance = caps.total_cap - count_recent(self._total_counts, time)
        withholding_caps = allocate_caps(list(best_by_user.values()), [], item_allowances, total_allowance)
        notified_users = []
        for (user, (item_id, _)), cap_name in zip(best_by_user.items(), withholding_caps, strict=True):
            if not cap_name and self.try_notify(user, int(item_id), time):
                self._item_counts[item_id] = add_count(self._item_counts[item_id], 1, time)
                self._total_counts = add_count(self._total_counts, 1, time)
                notified_users.append(user)
        return notified_users

    def try_notify(self, user: int, item: int, time: int) -> bool:
        """Record a notification of `item` to `user` at `time` and return True, if the user's limits allow."""
        history = try_extend_history(self._histories[user], str(item), time, self._settings)
        if history is None:
            return False
        self._histories[user] = history
        self.notifications.append(Notification(user, item, time))
        return True


def replay_notifications(
    history: History, settings: Settings, notification_settings: NotificationSettings
) -> dict[str, list[Notification]]:
    """Replay the test part of `history`, and return the notifications of freshrec and two baselines, by name.

    Lists are computed just before and after each of a user's baskets, and for all users once a day.
    """
    purchases = history.purchases
    replayer = Replayer(history, settings)
    start_time = history.test_start
    end_time = int(purchases["time"].max()) - _CONVERSION_WINDOW
    test_purchases = purchases[(purchases["time"] >= start_time) & (purchases["time"] < end_time)]
    users_by_refresh_time: dict[int, list[Array]] = defaultdict(list)
    for time, rows in group_indexes_by_key(test_purchases["time"]):
        users_by_refresh_time[time].append(test_purchases["user"][rows])
        users_by_refresh_time[time + 1].append(test_purchases["user"][rows])
    daily_times = range(start_time, end_time, DAY)
    for time in daily_times:
        users_by_refresh_time[time].append(np.arange(len(history.user_ids)))

    notifier = _Notifier(notification_settings)
    daily_notifier = _Notifier(notification_settings)
    same_time_notifications = []
    lists = np.full((len(history.user_ids), settings.top), UNKNOWN, np.int32)
    for time in sorted(users_by_refresh_time):
        replayer.replay_until(time)
        users = np.unique(np.concatenate(users_by_refresh_time[time])).astype(np.int64)
        users = users[replayer.index.has_interactions(users)]
        ranking = replayer.rank(users)
        added_mask = compute_added_mask(lists[users], ranking.items)
        candidates = find_notification_candidates(
            replayer.index, users, ranking, added_mask, notification_settings
        )
        lists[users] = ranking.items
        if time != start_time:  # There are no previous lists then, so every item counts as added.
            user_count = int(replayer.index.has_interactions(slice(len(replayer.index.users))).sum())
            for user in notifier.notify_strongest(users, candidates, user_count, time):
                same_time_notifications.append(Notification(user, int(lists[user, 0]), time))
        if time in daily_times:
            for user in users.tolist():
                daily_notifier.try_notify(user, int(lists[user, 0]), time)
    return {
        "notified": notifier.notifications,
        "first item, daily": daily_notifier.notifications,
        "first item, same moments": same_time_notifications,
    }


def count_conversions(history: History, notifications: list[Notification]) -> int:
    """Return the number of `notifications` whose user buys the item within the window, in `history`."""
    purchase_times = defaultdict(list)
    for user, item, time in history.purchases[["user", "item", "time"]].tolist():
        purchase_times[user, item].append(time)
    conversion_count = 0
    for user, item, notification_time in notifications:
        if any(0 <= time - notification_time < _CONVERSION_WINDOW for time in purchase_times[user, item]):
            conversion_count += 1
    return conversion_count


def main() -> None:
    """Print a Markdown table of the conversion rate of each notification policy."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.notifications")
    parser.add_argument("log", type=Path)
    parser.add_argument("--ranker", default="blend")
    parser.add_argument("--strength", type=float, default=1)
    arguments = parser.parse_args()
    history = read_log(arguments.log).to_history()
    settings = Settings(ranker=arguments.ranker)
    notification_settings = NotificationSettings(notify_strength=arguments.strength)
    print("| Pushed | Pushes | Bought within 7 days | Rate |\n| --- | --- | --- | --- |")
    for name, notifications in replay_notifications(history, settings, notification_settings).items():
        conversion_count = count_conversions(history, notifications)
        conversion_rate = conversion_count / max(len(notifications), 1)
        print(f"| {name} | {len(notifications):,} | {conversion_count:,} | {conversion_rate:.2%} |")


if __name__ == "__main__":
    main()
