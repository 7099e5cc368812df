"""The record of messages that `run` has not yet written to a blocked output. It contains no user id."""

from collections.abc import AsyncIterator
from typing import NamedTuple

import orjson

from store.core.scan import scan_hash
from store.core.store import Store
from store.tables.notifications import UserMessage

BACKLOG_FIELD = "output_backlog"  # of the meta hash; absent if there is no backlog


class BacklogState(NamedTuple):
    """What a later run needs to know about the unwritten messages."""

    min_list_version: int | None = None  # Every stored list from this version on may be unwritten.
    has_tombstones: bool = False
    has_notifications: bool = False


async def read_backlog_state(store: Store) -> BacklogState:
    """Return the state that `write_backlog_state` last stored."""
    return BacklogState(*orjson.loads(await store.redis.hget(store.keys.meta, BACKLOG_FIELD) or b"[]"))


async def write_backlog_state(store: Store, state: BacklogState) -> None:
    """Replace the stored state with `state`."""
    if state == BacklogState():
        await store.run_script("update_meta", "HDEL", BACKLOG_FIELD)
    else:
        await store.run_script("update_meta", "HSET", BACKLOG_FIELD, orjson.dumps(list(state)))


async def scan_list_versions(store: Store, min_version: int) -> AsyncIterator[tuple[str, int]]:
    """Yield the user id and version of each stored list whose version is at least `min_version`."""
    async for page in scan_hash(store, store.keys.lists):
        for user_id, message in page.items():
            version = orjson.loads(message)["version"]
            if version >= min_version:
                yield user_id.decode(), version


async def requeue_notifications(store: Store, notifications: list[UserMessage]) -> None:
    """Put `notifications` back in the outbox. No lease is checked, so no worker may be running."""
    if notifications:
        await store.redis.hset(store.keys.outbox, mapping=dict(notifications))
