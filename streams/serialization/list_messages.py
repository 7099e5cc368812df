"""Convert rankings to the list messages of the recommendations topic and of the HTTP API."""

from collections.abc import Sequence
from typing import Any

from recommender.index.index import Index
from recommender.ranking.result import Ranking
from streams.messages.schemas import SCHEMA_VERSION, ListedItem, ListMessage, LiveItem, LiveList
from streams.messages.timestamps import format_time, get_wall_time_ms

_SCORE_DECIMALS = 6


def build_list_messages(
    index: Index, user_ids: list[str], ranking: Ranking, versions: list[int], added_item_ids: list[list[str]]
) -> list[ListMessage]:
    """Return a message for each row of `ranking`. `user_ids`, `versions` and `added_item_ids` are by row."""
    as_of = format_stream_time(index)
    ranker_name = index.settings.ranker
    rows = zip(user_ids, versions, added_item_ids, *_build_item_columns(index, ranking), strict=True)
    messages = []
    for user_id, version, added, *item_fields in rows:
        items = list(map(ListedItem, *item_fields, strict=True))
        messages.append(ListMessage(user_id, version, as_of, added, items, ranker_name, SCHEMA_VERSION))
    return messages


def build_live_lists(index: Index, user_ids: Sequence[str | None], ranking: Ranking) -> list[LiveList]:
    """Return a list with item titles and attributes for each row of `ranking`. `user_ids` is by row."""
    as_of = format_stream_time(index)
    ranker_name = index.settings.ranker
    titles = index.titles[ranking.items].tolist()
    attributes = index.attributes[ranking.items].tolist()
    rows = zip(user_ids, *_build_item_columns(index, ranking), titles, attributes, strict=True)
    live_lists = []
    for user_id, *item_fields in rows:
        # The titles and attributes of a short list are padded to `top`, so `map` is not strict.
        items = list(map(LiveItem, *item_fields, strict=False))
        live_lists.append(LiveList(user_id, as_of, items, ranker_name, SCHEMA_VERSION))
    return live_lists


def format_stream_time(index: Index) -> str:
    """Return the stream time of `index` as RFC 3339 text, or the wall time if there is none yet."""
    return format_time(index.stream_time if index.stream_time > 0 else get_wall_time_ms())


def _build_item_columns(index: Index, ranking: Ranking) -> list[list[list[Any]]]:
    """Return the field values of ListedItem, indexed by field, row and rank."""
    scores = ranking.scores.round(_SCORE_DECIMALS) + 0.0  # Adding zero turns -0.0 into 0.0.
    causes = index.availability.mask_banned_items(ranking.causes)
    return ranking._replace(scores=scores, causes=causes).to_lists(index.items.ids)
