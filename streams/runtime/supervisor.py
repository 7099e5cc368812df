"""Keep a worker running: restart it with backoff, stop it on request, and exit if the event loop blocks."""

import asyncio
import faulthandler
import logging
import random
import time
from contextlib import suppress

from store.errors import NewerStoreError, StoreError
from streams.common.concurrency import cancel_tasks
from streams.common.errors import BrokerError, StalledError
from streams.runtime.worker import Worker

_log = logging.getLogger(__name__)

# All in seconds.
_INITIAL_BACKOFF = 0.25
_MAX_BACKOFF = 5.0
_BACKOFF_RESET_UPTIME = 30.0  # A failure after a run this long starts again from `_INITIAL_BACKOFF`.
_DRAIN_TIMEOUT = 25.0
_BLOCKED_LOOP_TIMEOUT = 300
_BLOCKED_LOOP_CHECK_PERIOD = 10


async def supervise_worker(worker: Worker, stop_event: asyncio.Event) -> None:
    """Run `worker` until `stop_event` is set, and restart it after a Redis or Kafka failure or a stall."""
    loop_monitor_task = asyncio.create_task(_exit_if_loop_blocks())
    backoff = _INITIAL_BACKOFF
    try:
        while not stop_event.is_set():
            started_at = time.monotonic()
            try:
                await _run_until_stopped(worker, stop_event)
            except (StoreError, BrokerError, StalledError) as error:
                # A failure at the first start is most likely a wrong setting, which a retry cannot fix.
                if isinstance(error, NewerStoreError) or not worker.has_started:
                    raise
                if time.monotonic() > started_at + _BACKOFF_RESET_UPTIME:
                    backoff = _INITIAL_BACKOFF
                jittered_delay = backoff * random.uniform(0.5, 1)
                await _wait_before_retry(stop_event, error, jittered_delay)
                backoff = min(2 * backoff, _MAX_BACKOFF)
        _log.info("Stopped.", {"event": "stopped"})
    finally:
        await cancel_tasks([loop_monitor_task])
        faulthandler.cancel_dump_traceback_later()


async def _run_until_stopped(worker: Worker, stop_event: asyncio.Event) -> None:
    """Run `worker` once. After `stop_event`, allow it up to `_DRAIN_TIMEOUT` to drain, then cancel it."""
    worker_task = asyncio.create_task(worker.run(stop_event))
    stop_task = asyncio.create_task(stop_event.wait())
    try:
        await asyncio.wait([worker_task, stop_task], return_when=asyncio.FIRST_COMPLETED)
        if worker.should_drain_on_stop:
            await asyncio.wait([worker_task], timeout=_DRAIN_TIMEOUT)
        if worker_task.done():
            worker_task.result()
    finally:
        await cancel_tasks([worker_task, stop_task])


async def _wait_before_retry(stop_event: asyncio.Event, error: Exception, delay: float) -> None:
    if not stop_event.is_set():
        fields = {"event": "retry", "error": str(error), "seconds": round(delay, 1)}
        _log.error("%(error)s Starting again from Redis in %(seconds)g s.", fields)
    with suppress(TimeoutError):
        await asyncio.wait_for(stop_event.wait(), delay)


async def _exit_if_loop_blocks() -> None:
    """Keep resetting faulthandler's exit timer, whose native thread runs even if Python is blocked."""
    while True:
        faulthandler.dump_traceback_later(_BLOCKED_LOOP_TIMEOUT, exit=True)
        await asyncio.sleep(_BLOCKED_LOOP_CHECK_PERIOD)
