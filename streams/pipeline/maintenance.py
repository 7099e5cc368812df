"""Periodic tasks: stream time ticks, Redis health checks, log trimming and the purge of deleted users."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from recommender.events import MAX_TIME
from store.admin.aof_rewrite import get_erasure_count_to_scrub, scrub_erased_data, seal_log_node
from store.admin.restore import drop_abandoned_restores
from store.admin.status import write_sold_item_count
from store.core.health import OUT_OF_MEMORY_MESSAGE, check_health
from store.event_log.log import TICK_PERIOD, EventLog
from streams.common.metrics import Metrics
from streams.replica.replica import Replica
from streams.shards.manager import ShardManager

_log = logging.getLogger(__name__)

_TRIM_POLL_PERIOD = 0.1  # seconds
MIN_PURGED_USERS_FOR_RELOAD = 5000  # Fewer use only a few megabytes.


class Maintenance:
    """The tasks that run every TICK_PERIOD, with or without input."""

    def __init__(
        self,
        get_replica: Callable[[], Replica],
        log: EventLog,
        shard_manager: ShardManager,
        metrics: Metrics,
        scrub_period: float,
    ) -> None:
        """`get_replica` follows reloads. `scrub_period` is the minimum number of seconds between purges."""
        self._get_replica = get_replica
        self._event_log = log
        self._shard_manager = shard_manager
        self._store = get_replica().store
        self._scrub_period = scrub_period
        self._metrics = metrics
        self._was_store_full = False
        self._saved_sold_item_count: int | None = None

    def create_loops(self) -> list[Coroutine[Any, Any, None]]:
        """Return a separate loop per task, because a tick can wait for memory that only trimming frees."""
        actions = (
            self._event_log.append_tick,
            self._check_store_health,
            self._trim_log,
            self._purge_if_leader,
            self.save_sold_item_count,
        )
        return [_run_periodically(action) for action in actions]

    def should_reload_replica(self) -> bool:
        """Return whether most of the replica's users are purged. Only a reload frees their array elements.

        A reload takes time in proportion to the live users, so its amortized cost for each purge is constant.
        """
        replica = self._get_replica()
        purged_count = replica.purged_user_count
        if purged_count < MIN_PURGED_USERS_FOR_RELOAD:
            return False
        live_count = len(replica.index.users) - purged_count
        # A reload would prolong a backlog and drop queued notifications, so these postpone it, up to a bound.
        processor = self._shard_manager.processor
        is_busy = replica.is_lagging or (processor is not None and processor.notifier.has_candidates)
        return purged_count > (2 * live_count if is_busy else live_count)

    async def purge_erased_data(self, min_interval: float = 0) -> None:
        """Remove erased users from Redis's log and files, unless that was done within `min_interval` seconds.

        The log is trimmed past the erasures first, or the rewritten append-only file would contain them.
        """
        if erasure_count := await get_erasure_count_to_scrub(self._store, min_interval):
            sealed_position = await seal_log_node(self._event_log)
            while self._get_replica().reader.trimmed_position < sealed_position:
                await asyncio.sleep(_TRIM_POLL_PERIOD)
                await self._trim_log()
            await scrub_erased_data(self._store, erasure_count)

    async def save_sold_item_count(self) -> None:
        """If this worker is the leader, store the number of items that have a sale, for `status`."""
        sold_item_count = None
        if self._shard_manager.is_leader:
            first_sale_times = self._get_replica().index.arrays.items["first_sale_time"]
            sold_item_count = int((first_sale_times != MAX_TIME).sum())
            if sold_item_count != self._saved_sold_item_count:
                await write_sold_item_count(self._store, sold_item_count)
        self._saved_sold_item_count = sold_item_count

    async def _purge_if_leader(self) -> None:
        if self._shard_manager.is_leader and not self._get_replica().is_recovering:
            await drop_abandoned_restores(self._store)
            await self.purge_erased_data(self._scrub_period)

    async def _trim_log(self) -> None:
        """Report the replica's position so that Redis can trim the log, and free what is no longer needed."""
        replica = self._get_replica()
        await replica.reader.retain_from(replica.position)
        self._metrics.delete_users(await replica.purge_deleted_users())
        # Without a shard processor, no refresh consumes the index's queued changes.
        if self._shard_manager.processor is None and replica.index.sale_change_count:
            await replica.guarded_ranker.apply_index_changes()

    async def _check_store_health(self) -> None:
        await check_health(self._store)
        if self._store.is_full and not self._was_store_full:
            _log.error(OUT_OF_MEMORY_MESSAGE, {"event": "redis_full"})
        elif self._was_store_full and not self._store.is_full:
            _log.info("Redis has free memory again.", {"event": "redis_has_room"})
        self._was_store_full = self._store.is_full


async def _run_periodically(action: Callable[[], Coroutine[Any, Any, object]]) -> None:
    while True:
        await asyncio.sleep(TICK_PERIOD)
        await action()
