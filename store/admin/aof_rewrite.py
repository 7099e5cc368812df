"""Scrub erased users from disk. Redis's append-only file keeps deleted data until it is rewritten."""

import asyncio
import logging

import redis.exceptions

from store.core.store import Store
from store.event_log.log import EventLog

_log = logging.getLogger(__name__)

# A trimmed entry stays in memory, and so in every snapshot, until its whole 4 KB stream node is freed.
_NODE_PADDING_BYTES = 8192
_REWRITE_POLL_INTERVAL = 0.05  # seconds


async def get_erasure_count_to_scrub(store: Store, period: float) -> int:
    """Return the erasure count to pass to `scrub_erased_data`.

    Returns 0 if every erasure is scrubbed, or if the last scrub started less than `period` seconds ago.
    """
    values = await store.redis.hmget(store.keys.meta, "erasures", "scrubbed", "scrubbed_at")
    erasure_count, scrubbed_count, scrubbed_at = (int(value or 0) for value in values)
    if erasure_count <= scrubbed_count:
        return 0
    now, _ = await store.redis.time()
    return erasure_count if now >= scrubbed_at + period else 0


async def seal_log_node(log: EventLog) -> int:
    """Fill the current stream node of `log`. Trimming to the returned position frees all earlier entries."""
    return await log.append_tick(padding=_NODE_PADDING_BYTES)


async def scrub_erased_data(store: Store, erasure_count: int) -> None:
    """Rewrite the append-only file and record `erasure_count` as scrubbed, or warn if the rewrite fails."""
    started_at, _ = await store.redis.time()
    try:
        is_scrubbed = await _rewrite_append_only_file(store)
    except redis.exceptions.ResponseError:
        is_scrubbed = False
    fields_and_values = ["scrubbed_at", started_at]
    if is_scrubbed:
        fields_and_values += ["scrubbed", erasure_count]
    else:
        message = "Redis would not rewrite its append-only file, which still names erased users."
        _log.warning(f"{message} Have it run BGREWRITEAOF.", {"event": "scrub_refused"})
    await store.run_script("update_meta", "HSET", *fields_and_values)


async def _rewrite_append_only_file(store: Store) -> bool:
    """Run a new rewrite to completion. Return True if it succeeded, or if there is no append-only file."""
    while True:
        # A rewrite in progress does not count, because it may have started before the deletions.
        persistence_info = await _wait_until_no_rewrite(store)
        if not persistence_info.get("aof_enabled"):
            return True
        try:
            await store.redis.bgrewriteaof()
            break
        except redis.exceptions.ResponseError as error:
            if "already in progress" not in str(error):
                raise
    persistence_info = await _wait_until_no_rewrite(store)
    return persistence_info["aof_last_bgrewrite_status"] == "ok"


async def _wait_until_no_rewrite(store: Store) -> dict[str, object]:
    """Return the reply to INFO PERSISTENCE once no rewrite is running or scheduled."""
    while True:
        info: dict[str, object] = await store.redis.info("persistence")
        if not info.get("aof_rewrite_in_progress") and not info.get("aof_rewrite_scheduled"):
            return info
        await asyncio.sleep(_REWRITE_POLL_INTERVAL)
