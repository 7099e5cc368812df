"""Claim a lease on the assigned shards, and run a ShardProcessor on them in rounds.

A round is one checkpoint followed by one refresh. A generation lasts until the assignment or the replica
changes, and has a new lease and a new processor after each FencedError.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from store.core.leases import ITEM_SHARD, Lease
from store.errors import FencedError
from store.event_log.log import TICK_PERIOD, EventLog
from streams.common.concurrency import StateCondition
from streams.common.settings import StreamSettings
from streams.common.sink import Sink
from streams.common.watchdog import Watchdog
from streams.pipeline.service_state import ServiceState
from streams.replica.replica import Replica
from streams.shards.processor import ShardProcessor

_log = logging.getLogger(__name__)

_BACKLOG_TIMEOUT = 2.0  # Seconds. A shorter backlog is read to its end before any list is computed.
_BACKLOG_DUTY_CYCLE = 0.2  # the fraction of time that rounds get during a longer backlog
_ROUND_TIMEOUT = 5.0  # Seconds that a new assignment waits for the round in progress.
_RECLAIM_DELAY = 0.25  # seconds
_MIN_IDLE_WAIT = 0.05  # seconds
_WATCHDOG_ACTIVITY = "Storing and publishing"


async def _assume_still_assigned() -> bool:
    return True


class ShardManager:
    """Owns the lifecycle of this worker's lease and ShardProcessor."""

    def __init__(
        self,
        replica: Replica,
        log: EventLog,
        sink: Sink,
        service: ServiceState,
        condition: StateCondition,
        watchdog: Watchdog,
        settings: StreamSettings,
    ) -> None:
        """The caller must notify `condition` whenever the replica has applied entries."""
        self._replica: Replica | None = replica
        self._event_log = log
        self._sink = sink
        self._service = service
        self._condition = condition
        self._watchdog = watchdog
        self._settings = settings
        # A Kafka worker replaces this with a check of its group membership.
        self.is_still_assigned: Callable[[], Awaitable[bool]] = _assume_still_assigned
        self.processor: ShardProcessor | None = None
        self._shards: list[int] = []
        self._generation = 0
        self._is_processing = False  # It stays true until the last round of an ended generation finishes.
        self._idle_position = -1  # the last log position at which no work was due or deferred

    @property
    def is_leader(self) -> bool:
        """Whether this worker processes ITEM_SHARD, and so runs the maintenance of the whole store."""
        return self.processor is not None and ITEM_SHARD in self._shards

    async def assign_shards(self, shards: list[int]) -> None:
        """Replace the assignment with `shards`, and wait up to _ROUND_TIMEOUT for the round in progress.

        A slower round is fenced when the next owner claims its shards.
        """
        self._shards = shards
        self._end_generation()
        await self._condition.wait_until(lambda: not self._is_processing, _ROUND_TIMEOUT)

    def set_replica(self, replica: Replica | None) -> None:
        """Start a new generation with `replica`. None suspends processing."""
        self._replica = replica
        self._end_generation()

    async def wait_until_idle_at(self, position: int) -> None:
        """Refill the flush limiter, and wait until no work is due or deferred at `position` or later."""
        if self.processor:
            self.processor.flush_limiter.refill_tokens()
        await self._condition.wait_until(lambda: self._idle_position >= position)

    async def run(self) -> None:
        """Run one generation after another, whenever there are shards and a replica."""
        while True:
            await self._condition.wait_until(lambda: self._shards and self._replica)
            await self._run_generation()

    async def _run_generation(self) -> None:
        generation = self._generation
        replica = self._replica

        def has_ended() -> bool:
            return self._generation != generation

        while replica and not has_ended():
            try:
                if processor := await self._claim_shards(replica, has_ended):
                    async with self._activate_processor(processor):
                        await self._run_rounds(processor, replica, has_ended)
            except FencedError:
                self.processor = None
                _log.warning("This worker's lease has ended, so a write was refused.", {"event": "fenced"})
                # A worker that Kafka has removed from the group must not reclaim the new owner's shards.
                while not await self._condition.wait_until(has_ended, _RECLAIM_DELAY):
                    if await self.is_still_assigned():
                        break

    async def _claim_shards(self, replica: Replica, has_ended: Callable[[], bool]) -> ShardProcessor | None:
        """Claim a lease, and return its processor, or None if the generation ends first."""
        lease = await Lease.claim(replica.store, self._shards)
        # The previous owner may have written state from any position up to `lease.head`. An older replica
        # would overwrite it with older state.
        await self._condition.wait_until(lambda: replica.position >= lease.head or has_ended())
        if not has_ended():
            self.processor = ShardProcessor(
                lease, replica, self._event_log, self._sink, self._service, self._settings
            )
        return self.processor

    async def _run_rounds(
        self, processor: ShardProcessor, replica: Replica, has_ended: Callable[[], bool]
    ) -> None:
        """Run rounds until `has_ended()`. A round that has started is completed."""
        backlog_timeout = _BACKLOG_TIMEOUT
        while True:
            is_caught_up = await self._condition.wait_until(
                lambda: not replica.is_lagging or has_ended(), backlog_timeout
            )
            if has_ended():
                return

            started_at = time.monotonic()
            with self._watchdog.monitor_activity(_WATCHDOG_ACTIVITY):
                await processor.write_checkpoint()
                await processor.refresh_lists()
                if replica.is_lagging or not processor.has_work:
                    await processor.wait_until_published()
            round_seconds = time.monotonic() - started_at

            if is_caught_up:
                backlog_timeout = _BACKLOG_TIMEOUT
            else:
                backlog_timeout = round_seconds * (1 / _BACKLOG_DUTY_CYCLE - 1)
            if processor.has_work:
                await asyncio.sleep(0)
            else:
                remaining_period = max(self._settings.refresh_period - round_seconds, 0)
                await self._condition.wait_until(has_ended, remaining_period)
            if not processor.has_work:
                await self._wait_for_work(processor, replica, has_ended)

    async def _wait_for_work(
        self, processor: ShardProcessor, replica: Replica, has_ended: Callable[[], bool]
    ) -> None:
        """Finish publishing, report if the processor is idle, and wait until another round is needed."""
        await self._finish_publishing(processor)
        if not (
            processor.has_work
            or processor.has_deferred_work
            or replica.is_lagging
            or replica.is_recovering
            or has_ended()
        ):
            self._idle_position = replica.position
            self._condition.notify_all()

        # Deferred work needs a round when input becomes idle. After that, each tick in the log starts one.
        timeout = None
        if processor.has_deferred_work:
            seconds_until_idle = processor.seconds_until_idle
            if seconds_until_idle > -TICK_PERIOD:
                timeout = max(seconds_until_idle, _MIN_IDLE_WAIT)
        await self._condition.wait_until(lambda: processor.has_work or has_ended(), timeout)

    @asynccontextmanager
    async def _activate_processor(self, processor: ShardProcessor) -> AsyncIterator[None]:
        """Set `_is_processing` for the body, and ensure that no publish of `processor` outlives it."""
        self._is_processing = True
        try:
            yield
            await self._finish_publishing(processor)
        except FencedError:
            # Lists in flight must reach the topic before the new owner is asked to supersede them.
            await self._finish_publishing(processor)
            raise
        finally:
            await processor.cancel_publishing()
            self._is_processing = False
            self._condition.notify_all()

    async def _finish_publishing(self, processor: ShardProcessor) -> None:
        with self._watchdog.monitor_activity(_WATCHDOG_ACTIVITY):
            await processor.wait_until_published()

    def _end_generation(self) -> None:
        self._generation += 1
        self.processor = None
        if self._replica:
            self._replica.backfill_detector.on_live_purchases = None  # ListMetrics had set it.
        self._condition.notify_all()
