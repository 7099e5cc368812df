"""`freshrec recommend`: compute lists from files, in memory."""

from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from freshrec.cli.options import (
    MODEL_SETTINGS,
    READER_SETTINGS,
    ItemsFileOption,
    PurchaseFilesArgument,
    with_settings,
)
from freshrec.console.terminal import get_progress_display, print_lines, stop_progress_before_output
from freshrec.settings.app import AppSettings

if TYPE_CHECKING:
    from recommender.index.index import Index
    from recommender.ranking.protocol import Ranker

_USERS_PER_BATCH = 2000


@with_settings(*READER_SETTINGS, "at", *MODEL_SETTINGS)
def recommend(
    settings: AppSettings,
    files: PurchaseFilesArgument,
    items: ItemsFileOption = None,
    user: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this user. May be repeated.")
    ] = None,
) -> None:
    """Print every user's list from a file, with no server.

    Lists are JSON lines, as of --at or else the file's last purchase. An unknown user gets trending items.
    """
    from freshrec.readers.loader import load_index
    from recommender.user_ids import normalize_user_id

    with get_progress_display():
        index, ranker = load_index(settings, files, items, settings.at)
        _print_lists(index, ranker, list(map(normalize_user_id, user or ())) or _get_active_user_ids(index))


def _get_active_user_ids(index: Index) -> list[str]:
    """Return the sorted ids of the users who have interactions."""
    all_users = slice(len(index.users))
    return sorted(index.users.ids[all_users][index.has_interactions(all_users)])


def _print_lists(index: Index, ranker: Ranker, user_ids: list[str]) -> None:
    from recommender.blend.training_queue import MAX_BASKETS_ON_IMPORT
    from recommender.ranking.protocol import Trainable
    from streams.serialization.list_messages import build_live_lists

    progress = get_progress_display()
    if isinstance(ranker, Trainable):
        training_task = progress.add_task("Learning", total=None)
        ranker.train(max_backlog=MAX_BASKETS_ON_IMPORT)  # `run` has the same limit, so their lists are equal.
        progress.remove_task(training_task)
    stop_progress_before_output()
    for start in progress.track(range(0, len(user_ids), _USERS_PER_BATCH), description="Ranking"):
        batch_user_ids = user_ids[start : start + _USERS_PER_BATCH]
        ranking = ranker.rank(index.users.get_indexes(batch_user_ids))
        print_lines(map(msgspec.json.encode, build_live_lists(index, batch_user_ids, ranking)))
