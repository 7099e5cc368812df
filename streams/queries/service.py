"""What the HTTP server needs from a worker. It outlives a pipeline, so reads survive an outage."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from typing import Literal, NamedTuple, Protocol

import numpy as np

from recommender.native.arrays import Array
from store.core.client import REDIS_ERRORS
from store.tables.notifications import UserMessage
from streams.common.metrics import Metrics
from streams.messages.record_batch import RecordBatch
from streams.pipeline.pipeline import Pipeline
from streams.replica.replica import Replica

Feed = Literal["recommendations", "notifications"]

# Seconds to wait for the replica to reach the head of the log, before a query and after a write.
_READ_SYNC_TIMEOUT = 0.25
_WRITE_SYNC_TIMEOUT = 5.0
_SYNC_RETRY_DELAY = 2.0  # Seconds after a failed wait during which queries do not wait.


class NotReadyError(Exception):
    """No replica has caught up with the log yet."""


class Ingress(Protocol):
    """The entry point for events that arrive by HTTP."""

    async def submit_batch(self, batch: RecordBatch) -> bool:
        """Wait until the records of `batch` are durable, and return whether they are also in the log."""


class FeedSource(Protocol):
    """The source of published messages for streaming to HTTP clients."""

    def subscribe(self, feed: Feed) -> AbstractAsyncContextManager[AsyncIterator[list[UserMessage]]]:
        """Open an iterator over batches of the messages that any worker publishes to `feed` from now on."""


class MetricsSnapshot(NamedTuple):
    """The gauges of a worker at one instant, and its counters."""

    counters: Metrics
    is_ready: bool
    is_connected: bool
    lag: int  # unread records
    list_memory_bytes: int
    list_ages: Array  # seconds, for each owned list


def _get_no_lag() -> int:
    return 0


class Service:
    """Routes reads to the last replica that caught up, and writes to the attached pipeline's ingress."""

    def __init__(self, feed_source: FeedSource, *, serves_queries: bool = True) -> None:
        """Without `serves_queries`, pipelines keep no ranking cache and no replica for reads."""
        self.feed_source = feed_source
        self.serves_queries = serves_queries
        self.metrics = Metrics()
        self._pipeline: Pipeline | None = None
        self._ingress: Ingress | None = None
        self._get_lag: Callable[[], int] = _get_no_lag
        self._replica: Replica | None = None
        self._sync_retry_at = 0.0

    @property
    def replica(self) -> Replica | None:
        """The last replica that caught up with the log. It may be behind by now."""
        return self._replica

    @property
    def is_connected(self) -> bool:
        """Whether a pipeline is running."""
        return self._pipeline is not None

    @property
    def accepts_events(self) -> bool:
        """Whether `submit_batch` may be called."""
        return self._ingress is not None

    @contextmanager
    def attach_pipeline(
        self, pipeline: Pipeline, ingress: Ingress, get_lag: Callable[[], int] = _get_no_lag
    ) -> Iterator[None]:
        """Use `pipeline` and `ingress` for the body. `get_lag` returns the number of unread records."""
        self._pipeline = pipeline
        self._ingress = ingress
        self._get_lag = get_lag
        if self.serves_queries:
            pipeline.add_ready_listener(self._set_replica)
        try:
            yield
        finally:
            self._pipeline = None
            self._ingress = None
            self._get_lag = _get_no_lag

    def stop_accepting_events(self) -> None:
        """Detach the ingress, so that the pipeline can drain."""
        self._ingress = None

    def get_lag(self) -> int:
        """Return the number of unread records in this worker's partitions."""
        return self._get_lag()

    def get_metrics_snapshot(self) -> MetricsSnapshot:
        """Return all metrics. The list ages take time proportional to the number of users."""
        list_memory_bytes, list_ages = self._pipeline.measure_lists() if self._pipeline else (0, np.zeros(0))
        return MetricsSnapshot(
            counters=self.metrics,
            is_ready=self._replica is not None,
            is_connected=self.is_connected,
            lag=self.get_lag(),
            list_memory_bytes=list_memory_bytes,
            list_ages=list_ages,
        )

    async def submit_batch(self, batch: RecordBatch) -> bool:
        """Wait until `batch` is durable, and return whether `replica` has also applied it."""
        assert self._ingress is not None
        return await self._ingress.submit_batch(batch) and await self._wait_until_caught_up(
            _WRITE_SYNC_TIMEOUT
        )

    async def get_current_replica(self) -> Replica:
        """Return the replica that serves queries, or raise NotReadyError.

        It includes all events that any worker has ingested, unless Redis is slow or unavailable.
        """
        if self._replica and time.monotonic() >= self._sync_retry_at:
            is_caught_up = await self._wait_until_caught_up(_READ_SYNC_TIMEOUT)
            if not is_caught_up:
                self._sync_retry_at = time.monotonic() + _SYNC_RETRY_DELAY
        if self._replica is None:
            raise NotReadyError
        return self._replica

    async def _wait_until_caught_up(self, timeout: float) -> bool:
        """Wait up to `timeout` seconds, and return whether `replica` has reached the log's current head."""
        if pipeline := self._pipeline:
            with suppress(*REDIS_ERRORS):  # These include TimeoutError.
                async with asyncio.timeout(timeout):
                    await pipeline.wait_until_applied(await pipeline.log.get_head_position())
                return pipeline.replica is self._replica
        return False

    def _set_replica(self, replica: Replica) -> None:
        self._replica = replica
