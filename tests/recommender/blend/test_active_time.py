"""Quiet gaps, and their effect on lists."""

import numpy as np
import pytest

from recommender.blend.active_time import HOUR_COUNT, HourlySales, update_quiet_gaps
from recommender.events import HOUR
from recommender.index.index_arrays import SALE_CHANGE
from tests.support.engines import add_rows, create_engine
from tests.support.generated_shops import generate_clustered_purchases
from tests.support.pipeline_harness import DAY

ROWS = generate_clustered_purchases()
LAST_TIME = ROWS[-1][2]


def compute_skipped_hours(*batches):
    """Apply `batches` of (hour, is_added) in turn, and return the skipped hours by Unix hour."""
    hourly_sales = HourlySales.allocate()
    skipped_hours = np.zeros(HOUR_COUNT, np.int32)
    for batch in batches:
        changes = np.array([(0, 0, hour * HOUR, is_added) for hour, is_added in batch], SALE_CHANGE)
        update_quiet_gaps(hourly_sales, changes, skipped_hours)
    return skipped_hours


@pytest.mark.parametrize("spacing", [1, 24])
def test_gap_shrinks_to_smallest_spacing(spacing):
    hours = [*range(0, 100 * spacing + 1, spacing), 100 * spacing + 500]
    skipped_hours = compute_skipped_hours([(hour, True) for hour in hours])
    assert skipped_hours[hours].tolist() == [0] * 101 + [500 - spacing]


def test_nights_are_not_gaps():
    sales = [(hour, True) for hour in range(2400) if hour % 24 < 8]
    assert not compute_skipped_hours(sales).any()


def test_gaps_are_independent_of_arrival_order():
    sales = [(hour, True) for hour in [*range(1000, 1100), *range(1500, 1600)]]
    refunded_sales = [(0, True), (1300, True)]
    refunds = [(0, False), (1300, False)]
    skipped_hours = compute_skipped_hours(sales[150:], refunded_sales, sales[:150], refunds)
    assert np.array_equal(skipped_hours, compute_skipped_hours(sales))


@pytest.mark.parametrize("delay_days", [[3], [21], [1000], [7, 14, 21, 28]])
def test_purchases_after_gaps_keep_lists(delay_days):
    user_ids = ["unknown", *(f"u{user}" for user in range(100))]
    engine = create_engine(ROWS)
    lists_before = engine.recommend(user_ids)
    add_rows(engine, [("tester", "obscure", LAST_TIME + days * DAY) for days in delay_days])
    kept_counts = [
        len(set(before.item_ids) & set(after.item_ids))
        for before, after in zip(lists_before, engine.recommend(user_ids), strict=True)
    ]
    assert kept_counts[0] >= 8
    assert np.mean(kept_counts[1:]) >= 8
