"""The order and contents of the sale timelines."""

import zlib
from collections import defaultdict

import numpy as np
import pytest

from recommender import Settings
from recommender.api.factory import create_ranker
from recommender.blend.timelines import toggle_sales
from recommender.events import SECOND
from recommender.index.index import Index
from recommender.index.index_arrays import SALE_CHANGE
from recommender.index.interactions import HASH_BITS, SALE
from recommender.structures.ragged_array import RaggedArray
from tests.support.engines import make_events
from tests.support.pipeline_harness import T0


def find_colliding_ids():
    """Return ids that each share their sort-key hash with another, grouped by hash."""
    ids_by_hash = defaultdict(list)
    for id_ in map(str, range(3000)):
        ids_by_hash[zlib.crc32(id_.encode()) % 2**HASH_BITS].append(id_)
    return [id_ for ids in ids_by_hash.values() if len(ids) > 1 for id_ in ids]


def build_first_timelines(ids):
    """Let each of `ids` buy all `ids` at one time, and return the ids in user 0's and item 0's timelines."""
    index = Index(Settings())
    rows = [(user_id, item_id, T0) for user_id in ids for item_id in ids]
    index.apply_events(make_events(rows), T0 * SECOND)
    ranker = create_ranker(index)
    ranker.apply_index_changes()
    timelines = ranker._context.timelines
    item_ids = index.items.ids[timelines.by_user.get_list(0)["other_index"]].tolist()
    user_ids = index.users.ids[timelines.by_item.get_list(0)["other_index"]].tolist()
    return item_ids, user_ids


@pytest.mark.parametrize("time_scale", [1, 5, 2**40])
def test_toggle_sales_matches_sorted_set(time_scale):
    rng = np.random.default_rng(0)
    user_count = 300
    item_count = 3
    timelines = RaggedArray.empty(SALE).ensure_list_count(item_count)
    users = Index(Settings()).users
    users.add([f"{user:03}" for user in range(user_count)])  # These ids sort in index order.
    users.hashes[:user_count] = rng.integers(4, size=user_count)
    expected_sales = set()
    for change_count in (3, 3000, 1, 40, 700):
        changes = np.zeros(change_count, SALE_CHANGE)
        changes["user"] = rng.integers(user_count, size=change_count)
        changes["item"] = rng.integers(item_count, size=change_count)
        changes["time"] = (rng.standard_normal(change_count) ** 3 * time_scale).astype(np.int64)
        timelines = toggle_sales(timelines, changes, users)

        for user, item, time, _ in changes.tolist():
            sort_key = time << HASH_BITS | int(users.hashes[user])
            expected_sales ^= {(item, sort_key, user)}
        sales = [(item, *sale) for item in range(item_count) for sale in timelines.get_list(item).tolist()]
        assert sales == sorted(expected_sales)


def test_hash_collision_order_ignores_arrival_order():
    ids = find_colliding_ids()[:20]
    assert len(ids) == 20
    assert build_first_timelines(ids) == build_first_timelines(ids[::-1])
