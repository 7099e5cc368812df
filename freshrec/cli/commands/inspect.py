"""`freshrec inspect`: print one user's stored state."""

from typing import Annotated, Any

import orjson
import typer

from freshrec.cli.options import DataDirOption, JsonOption, with_settings
from freshrec.console.terminal import escape_control_characters, print_lines
from freshrec.errors import InputError
from freshrec.settings.app import AppSettings


@with_settings("redis", "prefix")
def inspect(
    settings: AppSettings,
    user: Annotated[str, typer.Argument(metavar="USER", help="The user's id.", show_default=False)],
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a user's ratings, norm, neighbours and list in Redis."""
    from freshrec.cli.store_access import run_with_store
    from store.tables.rows import inspect_user

    user_state = run_with_store(settings, data_dir, lambda store: inspect_user(store, user))
    if user_state is None:
        raise InputError(f"The store holds nothing for user {user!r}. Check the id and --prefix.")
    if as_json:
        print_lines([orjson.dumps(user_state)])
    else:
        print_lines(escape_control_characters(line).encode() for line in _format_user_state(user_state))


def _format_user_state(user_state: dict[str, Any]) -> list[str]:
    lines = [f"Ratings (norm {user_state['norm']:.4f})"]
    for item_id, rating in user_state["ratings"].items():
        lines.append(f"  {rating:9g}  {item_id}")
    lines.append("Neighbours")
    for neighbour in user_state["neighbours"]:
        lines.append(f"  {neighbour['similarity']:9.4f}  {neighbour['user_id']}")
    if published_list := user_state["list"]:
        lines.append(f"List (version {published_list['version']}, as of {published_list['as_of']})")
        for item in published_list["items"]:
            lines.append(f"  {item['score']:9.4f}  {item['item_id']}  ({item['reason']})")
    return lines
