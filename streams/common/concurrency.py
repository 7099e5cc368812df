"""asyncio helpers for waiting on shared state and cancelling tasks."""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

_CANCEL_RETRY_PERIOD = 0.1  # seconds


class StateCondition:
    """A condition variable without a lock, for the tasks of one event loop.

    A task that changes state on which another may be waiting must call `notify_all`.
    """

    def __init__(self) -> None:
        self._state_changed = asyncio.Event()

    def notify_all(self) -> None:
        """Make every waiting task evaluate its predicate again."""
        self._state_changed.set()
        self._state_changed.clear()

    async def wait_until(self, predicate: Callable[[], object], timeout: float | None = None) -> bool:
        """Wait until `predicate` is true or `timeout` seconds have passed, and return its final value.

        If `predicate` is already true, this does not yield to the event loop.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not predicate():
                    await self._state_changed.wait()
        return bool(predicate())


async def cancel_tasks(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel `tasks` repeatedly until they end, since their cleanup can block on a server that is down."""
    while running_tasks := [task for task in tasks if not task.done()]:
        for task in running_tasks:
            task.cancel()
        await asyncio.wait(running_tasks, timeout=_CANCEL_RETRY_PERIOD)
    await asyncio.gather(*tasks, return_exceptions=True)


async def wait_until_set(event: asyncio.Event, *, monitored_task: asyncio.Task[None]) -> None:
    """Wait until `event` is set. If `monitored_task` fails first, raise its exception."""
    event_task = asyncio.create_task(event.wait())
    try:
        await asyncio.wait([event_task, monitored_task], return_when=asyncio.FIRST_COMPLETED)
        if monitored_task.done():
            monitored_task.result()
        await event_task
    finally:
        event_task.cancel()


async def run_in_thread[*Arguments, Result](
    function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Like `asyncio.to_thread`, but a cancellation takes effect only after `function` has returned.

    A thread cannot be interrupted, so a lock that the caller holds for it must not be released earlier.
    """
    future = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
    try:
        return await asyncio.shield(future)
    finally:
        while not future.done():
            with suppress(asyncio.CancelledError):  # The first one is still propagating.
                await asyncio.wait([future])
