"""The dashboard's data for one user: purchases by time group, neighbours and the current list."""

from typing import Any

import numpy as np

from recommender.events import DAY
from recommender.index.index import Index
from recommender.native.arrays import Array
from recommender.ranking.protocol import Ranker
from recommender.ranking.result import to_unpadded_lists
from recommender.structures.vocabulary import NO_ITEMS, UNKNOWN
from recommender.user_ids import normalize_user_id
from streams.serialization.list_messages import build_live_lists

_MAX_ITEMS_PER_CELL = 6
_DISPLAY_DECIMALS = 3


def build_user_profile(index: Index, ranker: Ranker, user_id: str) -> dict[str, Any]:
    """Return the body of /dashboard/user for `user_id`."""
    user_id = normalize_user_id(user_id)
    users = index.users.get_indexes([user_id])
    ranking = ranker.rank(users)
    grid = _build_rating_grid(index, int(users[0]))
    (neighbour_ids,), (similarities,) = to_unpadded_lists(
        ranking.neighbours, index.users.ids[ranking.neighbours], ranking.similarities
    )
    (live_list,) = build_live_lists(index, [user_id], ranking)
    time_groups = index.time_groups
    return {
        "purchases": sum(cell["count"] for row in grid for cell in row),
        "purchase_boundaries": _convert_to_days(time_groups.purchase_boundaries),
        "launch_boundaries": _convert_to_days(time_groups.launch_boundaries),
        "grid": grid,
        "neighbours": list(zip(neighbour_ids, similarities, strict=True)),
        "list": live_list,
        "titles": [
            [entry.because, index.catalogue.get_value(entry.because, "title")]
            for entry in live_list.items
            if entry.because
        ],
    }


def _build_rating_grid(index: Index, user: int) -> list[list[dict[str, Any]]]:
    """Return the rating table as grid[launch_group][purchase_group], with the items of `user` in it."""
    owned_items = NO_ITEMS
    launch_groups = NO_ITEMS
    purchase_groups = NO_ITEMS
    if user != UNKNOWN:
        owned_items = index.get_owned_items(user)
        launch_groups, purchase_groups = index.get_owned_item_groups(user)

    def build_cell(launch_group: int, purchase_group: int) -> dict[str, Any]:
        items = owned_items[(launch_groups == launch_group) & (purchase_groups == purchase_group)]
        named_items = items[~index.availability.is_banned(items)][-_MAX_ITEMS_PER_CELL:]
        return {
            "rating": float(index.rating_table[launch_group, purchase_group]),
            "count": len(items),
            "items": [index.titles[item] or index.items.ids[item] for item in named_items],
        }

    launch_group_count, purchase_group_count = index.rating_table.shape
    return [
        [build_cell(launch_group, purchase_group) for purchase_group in range(purchase_group_count)]
        for launch_group in range(launch_group_count)
    ]


def _convert_to_days(durations_ms: Array) -> list[float]:
    days: list[float] = np.round(durations_ms / DAY, _DISPLAY_DECIMALS).tolist()
    return days
