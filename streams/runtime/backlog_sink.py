"""Keep a blocked output from blocking the embedded pipeline, which would stop checkpoints and erasures.

A write that exceeds a timeout continues in the background, and later messages wait in a backlog that holds
the latest one for each user. Lists wait in Redis. Tombstones wait only in memory, because storing them would
keep the ids of erased users on disk.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine
from itertools import islice
from typing import Any

from store.core.store import Store
from store.tables.lists import OutgoingList, read_lists
from store.tables.notifications import UserMessage
from store.tables.output_backlog import (
    BacklogState,
    read_backlog_state,
    requeue_notifications,
    scan_list_versions,
    write_backlog_state,
)
from streams.common.concurrency import StateCondition, cancel_tasks
from streams.common.sink import Sink
from streams.messages.schemas import Rejection

_log = logging.getLogger(__name__)

_MAX_MESSAGES_PER_WRITE = 200
_STORED_MESSAGE = b""  # In the backlog, this replaces a list's message, which is read from Redis again.


class _Output[Message: (OutgoingList, UserMessage)]:
    """The backlog of one output. `write` delivers messages, and is never called concurrently."""

    def __init__(
        self, name: str, write: Callable[[list[Message]], Coroutine[Any, Any, None]], timeout: float | None
    ) -> None:
        self._name = name
        self._write: Callable[[list[Message]], Coroutine[Any, Any, None]] = write
        self._timeout = timeout
        self._write_task: asyncio.Task[None] | None = None
        self._timed_out_messages: list[Message] = []
        self.condition = StateCondition()
        self.backlog: OrderedDict[str, Message] = OrderedDict()  # by user id
        self.is_blocked = False

    async def try_write(self, messages: list[Message]) -> bool:
        """Return whether `messages` were written in time. If not, the caller must pass them to `enqueue`."""
        if self.is_blocked:
            return False
        self._write_task = asyncio.create_task(self._write(messages))
        await asyncio.wait([self._write_task], timeout=self._timeout)
        if not self._write_task.done():
            fields = {"event": "output_blocked", "output": self._name}
            _log.warning("The output of %(output)s is not being read. They wait until it is.", fields)
            return False
        write_task = self._write_task
        self._write_task = None
        write_task.result()
        return True

    def enqueue(self, messages: list[Message]) -> None:
        """Add `messages` to the backlog. Each replaces its user's previous message."""
        self.backlog.update((message.user_id, message) for message in messages)
        if not self.is_blocked:
            self._timed_out_messages = messages
            self.is_blocked = True
            self.condition.notify_all()

    async def drain_backlog(self, on_drained: Callable[[], Awaitable[None]]) -> None:
        """Write the backlog whenever there is one, and then call `on_drained`. Run until cancelled."""
        try:
            while True:
                await self.condition.wait_until(lambda: self.is_blocked)
                if self._write_task:
                    await self._write_task
                    self._write_task = None
                    self._remove_messages(self._timed_out_messages)
                self._timed_out_messages = []
                while self.backlog:
                    messages = list(islice(self.backlog.values(), _MAX_MESSAGES_PER_WRITE))
                    await self._write(messages)
                    self._remove_messages(messages)
                self.is_blocked = False
                await on_drained()
                self.condition.notify_all()
        finally:
            await cancel_tasks([self._write_task] if self._write_task else [])

    def _remove_messages(self, messages: list[Message]) -> None:
        for message in messages:
            if self.backlog.get(message.user_id) is message:
                del self.backlog[message.user_id]


class BacklogSink:
    """A `Sink` that waits at most `write_timeout` seconds for `sink`, or indefinitely if that is None.

    Call `load_backlog`, run the coroutines of `create_loops` with the pipeline, and then call `save_backlog`.
    """

    def __init__(self, store: Store, sink: Sink, write_timeout: float | None) -> None:
        self._store = store
        self._sink = sink
        self._lists = _Output("lists", self._write_lists, write_timeout)
        self._notifications = _Output("notifications", sink.send_notifications, write_timeout)
        self._state = BacklogState()
        self._stored_state = BacklogState()
        self._state_lock = asyncio.Lock()

    async def load_backlog(self) -> None:
        """Enqueue the lists that the previous run left unwritten, and report the messages that it lost."""
        self._stored_state = await read_backlog_state(self._store)
        min_version, has_tombstones, has_notifications = self._stored_state
        for kind, is_lost in (("tombstones", has_tombstones), ("notifications", has_notifications)):
            if is_lost:
                message = "The previous run ended while its output was blocked, and may have lost %(kind)s."
                _log.error(message, {"event": "output_lost", "kind": kind})
        if min_version is not None:
            self._state = BacklogState(min_version)
            lists = [
                OutgoingList(user_id, version, _STORED_MESSAGE)
                async for user_id, version in scan_list_versions(self._store, min_version)
            ]
            self._lists.enqueue(lists)
        await self._save_state()

    def create_loops(self) -> list[Coroutine[Any, Any, None]]:
        """Return the endless coroutines that write the backlogs."""
        return [output.drain_backlog(self._save_state) for output in (self._lists, self._notifications)]

    async def publish_lists(self, lists: list[OutgoingList]) -> None:
        """Write `lists`, or else record that they are unwritten."""
        if self._notifications.backlog:
            for outgoing in lists:
                if outgoing.message is None:
                    self._notifications.backlog.pop(outgoing.user_id, None)
        if await self._lists.try_write(lists):
            return
        self._lists.enqueue(
            [outgoing._replace(message=outgoing.message and _STORED_MESSAGE) for outgoing in lists]
        )
        min_version = min(outgoing.version for outgoing in lists)
        self._state = self._state._replace(
            min_list_version=min(min_version, self._state.min_list_version or min_version),
            has_tombstones=self._state.has_tombstones or any(outgoing.message is None for outgoing in lists),
        )
        await self._save_state()

    async def send_notifications(self, notifications: list[UserMessage]) -> None:
        """Write `notifications`, or else record that they are unwritten."""
        if await self._notifications.try_write(notifications):
            return
        backlog = self._notifications.backlog
        if replaced_count := sum(notification.user_id in backlog for notification in notifications):
            fields = {"event": "output_lost", "kind": "notifications", "count": replaced_count}
            _log.error("%(count)d unwritten notifications were replaced by their users' next ones.", fields)
        self._notifications.enqueue(notifications)
        self._state = self._state._replace(has_notifications=True)
        await self._save_state()

    async def send_rejections(self, rejections: list[Rejection]) -> None:
        """Pass `rejections` to the sink, which must not block on them."""
        await self._sink.send_rejections(rejections)

    async def wait_until_written(self, timeout: float | None) -> None:
        """Wait up to `timeout` seconds for empty backlogs. Tombstones go first, as no later run has them."""
        for user_id in self._get_tombstone_user_ids():
            self._lists.backlog.move_to_end(user_id, last=False)
        await asyncio.gather(
            self._lists.condition.wait_until(lambda: not self._lists.is_blocked, timeout),
            self._notifications.condition.wait_until(lambda: not self._notifications.is_blocked, timeout),
        )

    async def save_backlog(self) -> None:
        """Leave the unwritten messages to the next run, and log their counts. Stop the pipeline first."""
        notifications = list(self._notifications.backlog.values())
        tombstone_count = len(self._get_tombstone_user_ids())
        list_count = len(self._lists.backlog) - tombstone_count
        await requeue_notifications(self._store, notifications)
        self._state = self._state._replace(has_tombstones=tombstone_count > 0, has_notifications=False)
        await self._save_state()
        if list_count or notifications:
            fields = {"event": "output_deferred", "lists": list_count, "notifications": len(notifications)}
            _log.warning("The next run writes %(lists)d lists and %(notifications)d notifications.", fields)
        if tombstone_count:
            fields = {"event": "output_lost", "kind": "tombstones", "count": tombstone_count}
            _log.error(
                "%(count)d tombstones were not written. Their users are deleted from the store.", fields
            )

    def _get_tombstone_user_ids(self) -> list[str]:
        return [user_id for user_id, outgoing in self._lists.backlog.items() if outgoing.message is None]

    async def _write_lists(self, lists: list[OutgoingList]) -> None:
        """Write `lists`, with the stored message in place of each _STORED_MESSAGE."""
        if user_ids := [outgoing.user_id for outgoing in lists if outgoing.message == _STORED_MESSAGE]:
            stored_messages = dict(zip(user_ids, await read_lists(self._store, user_ids), strict=True))
            # A user whose stored list is gone has been deleted, and a tombstone follows.
            lists = [
                outgoing._replace(message=stored_messages.get(outgoing.user_id, outgoing.message))
                for outgoing in lists
                if stored_messages.get(outgoing.user_id, _STORED_MESSAGE) is not None
            ]
        await self._sink.publish_lists(lists)

    async def _save_state(self) -> None:
        """Store the state if it has changed. The part for an output that is not blocked is cleared first."""
        async with self._state_lock:
            if not self._lists.is_blocked:
                self._state = self._state._replace(min_list_version=None, has_tombstones=False)
            if not self._notifications.is_blocked:
                self._state = self._state._replace(has_notifications=False)
            state = self._state
            if state != self._stored_state:
                await write_backlog_state(self._store, state)
                self._stored_state = state
