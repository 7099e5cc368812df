"""The popularity rankings, which skip whole item blocks, against a scan of every item."""

import random
from collections import defaultdict

import numpy as np
import pytest

from recommender import Settings
from recommender.api.factory import create_ranker
from recommender.blend.item_blocks import NOT_OFFERED, RANKING_SALE_COUNTS
from recommender.blend.popularity import FAST, RISING, STEADY, UNSOLD, compute_rate_from_age
from recommender.events import DAY, HOUR, SECOND, Events, ItemChange
from recommender.index.index import Index

START_TIME = 1_700_000_000 * SECOND
DAYS_PER_STEP = 6
RANKING_CAPACITY = 160


class RandomHistory:
    """An index that receives random events, and a plain copy of its sales, launches and availability."""

    def __init__(self, rng):
        self.index = Index(Settings())
        self.sale_times = defaultdict(set)  # by item id; each time has its own user
        self.launch_times = {}
        self.is_available = defaultdict(lambda: True)
        self._rng = rng

    def apply_step(self, step, stream_time):
        """Advance to `stream_time`, and apply purchases, refunds, availability changes and one launch."""
        rng = self._rng
        item_ids = [f"i{int(rng.random() ** 3 * 900) + step * 8}" for _ in range(600)]
        times = [stream_time - rng.randrange(10 * DAY) for _ in item_ids]
        for item_id, time in zip(item_ids, times, strict=True):
            self.sale_times[item_id].add(time)
        user_ids = [f"u{time}" for time in times]
        self.index.apply_events(Events.from_lines(user_ids, item_ids, np.array(times)), stream_time)

        for item_id in rng.sample(item_ids, 30):
            refunded_times = set(sorted(self.sale_times[item_id])[-2:])
            self.sale_times[item_id] -= refunded_times
            for time in refunded_times:
                self.index.apply_events(Events.from_lines([f"u{time}"], [item_id], np.array([time]), True))

        launch_time = stream_time + rng.randrange(-40 * DAY, 10 * DAY)
        self.launch_times[f"new{step}"] = launch_time
        availability = {item_id: rng.random() < 0.5 for item_id in rng.sample(item_ids, 10)}
        self.is_available |= availability
        changes = [ItemChange(item_id, step, {"available": value}) for item_id, value in availability.items()]
        changes.append(ItemChange(f"new{step}", step, {"launched_at": launch_time}))
        self.index.apply_events(Events(item_changes=changes))

    def get_timelines(self, cutoff_time):
        """Return the sorted sale times before `cutoff_time` of each item that has any, by item id."""
        timelines = {}
        for item_id, times in self.sale_times.items():
            timeline = sorted(time for time in times if time < cutoff_time)
            if timeline:
                timelines[item_id] = timeline
        return timelines


def assert_popularity_matches(popularity, history, cutoff_time):
    """Assert that the state, rankings and item flags of `popularity` are those of `history`."""
    items = history.index.items
    timelines = history.get_timelines(cutoff_time)
    now = max(timeline[-1] for timeline in timelines.values())
    first_sale_time = min(timeline[0] for timeline in timelines.values())
    assert popularity.state[["now", "first_sale"]].tolist() == [(now, first_sale_time)]

    def compute_age(time):
        skipped_hours = popularity.state["skipped_hours"][0]
        return now - time - int(skipped_hours[now // HOUR] - skipped_hours[time // HOUR]) * HOUR

    rankings = [
        items.ids[row[:length]].tolist()
        for row, length in zip(popularity.top_items.indexes, popularity.lengths, strict=True)
    ]
    for ranking_index in (RISING, FAST, STEADY):
        window_size = RANKING_SALE_COUNTS[ranking_index]
        rates = {}
        for item_id, timeline in timelines.items():
            if history.is_available[item_id]:
                window_age = compute_age(timeline[-window_size:][0])
                rates[item_id] = compute_rate_from_age.py_func(
                    window_age, len(timeline), window_size, compute_age(first_sale_time), SECOND
                )
        ranked_rates = [rates[item_id] for item_id in rankings[ranking_index]]
        expected_rates = sorted(rates.values(), reverse=True)[:RANKING_CAPACITY]
        assert ranked_rates == pytest.approx(expected_rates, rel=1e-9, abs=0)

    launch_times = history.launch_times
    new_item_ids = [item_id for item_id, time in launch_times.items() if 0 <= cutoff_time - time < 30 * DAY]
    assert rankings[UNSOLD] == sorted(new_item_ids, key=launch_times.get, reverse=True)

    for item_id, timeline in timelines.items():
        age = now - timeline[0]
        launch_group = (age < 30 * DAY) + (age < 60 * DAY)
        expected_flags = launch_group if history.is_available[item_id] else launch_group + NOT_OFFERED
        (item,) = items.get_indexes([item_id])
        assert popularity.blocks.item_state["flags"][item] == expected_flags


@pytest.mark.parametrize("gap_days", [0, 9])
def test_popularity_rankings_match_full_scan(gap_days):
    """After each step, they are updated to a random past cutoff and then to the present."""
    rng = random.Random(0)
    history = RandomHistory(rng)
    ranker = create_ranker(history.index)
    for step in range(1, 25):
        elapsed_days = step * DAYS_PER_STEP + step // 3 * gap_days
        stream_time = START_TIME + elapsed_days * DAY
        history.apply_step(step, stream_time)
        ranker.apply_index_changes()

        past_time = stream_time - rng.randrange(min(elapsed_days, 80) * DAY)
        for cutoff_time in (past_time, stream_time + 1):
            ranker._update_popularity(cutoff_time, cutoff_time)
            assert_popularity_matches(ranker._context.popularity, history, cutoff_time)
