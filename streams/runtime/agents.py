"""Run a Faust app and its ingest agents concurrently with the pipeline's loops."""

import asyncio
import gc
import sys
from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Iterable
from typing import Any

from streams.common.concurrency import cancel_tasks
from streams.kafka.faust_app import create_faust_app
from streams.messages.record_batch import RecordKind

_GC_THRESHOLD = 50_000  # allocations
_GIL_SWITCH_INTERVAL = 0.0005  # seconds


class AgentRunner:
    """A Faust app called `name`, whose run ends at the first failure of any agent.

    It connects to a broker only with `use_kafka`. `options` are additional Faust settings.
    """

    def __init__(self, name: str, *, use_kafka: bool, **options: Any) -> None:
        self.app = create_faust_app(name, use_kafka=use_kafka, **options)
        self.started = asyncio.Event()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def add_agent[Event](
        self, kind: RecordKind, channel: Any, ingest: Callable[[Event], Awaitable[None]]
    ) -> None:
        """Add an agent named `kind` that calls `ingest` for each event of `channel`, in order."""

        async def agent(events: AsyncIterable[Event]) -> None:
            async for event in events:
                await self.run_guarded(ingest(event))

        self.app.agent(channel, name=kind)(agent)

    async def run_guarded(self, operation: Awaitable[None]) -> None:
        """Await `operation`, and make `run` raise its exception. Faust would skip the batch and continue."""
        try:
            await operation
        except Exception as error:
            if not self._failure.done():
                self._failure.set_exception(error)

    async def run(self, coroutines: Iterable[Coroutine[Any, Any, None]]) -> None:
        """Run the app and `coroutines` until one of them returns or raises, then stop them all."""
        _tune_interpreter()
        tasks = [asyncio.create_task(coroutine) for coroutine in (*coroutines, self._run_app())]
        try:
            completed, _ = await asyncio.wait([*tasks, self._failure], return_when=asyncio.FIRST_COMPLETED)
            for future in completed:
                future.result()
        finally:
            self._failure.cancel()
            await cancel_tasks(tasks)
            await self.app.stop()
            gc.unfreeze()

    async def _run_app(self) -> None:
        await self.app.start()
        self.started.set()
        await self.app.wait_for_stopped()
        raise self.app.crash_reason or RuntimeError("Faust stopped")


def _tune_interpreter() -> None:
    # Each full collection would otherwise traverse the libraries' objects, several times a second.
    gc.freeze()
    # A ranking round allocates thousands of short-lived lists, and few reference cycles.
    gc.set_threshold(_GC_THRESHOLD)
    # A kernel's thread acquires the GIL to start and to return, and by default waits 5 ms each time.
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL)
