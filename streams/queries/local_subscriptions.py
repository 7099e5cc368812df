"""Fan-out of the embedded pipeline's messages to subscribers in the same process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from store.tables.lists import OutgoingList
from store.tables.notifications import UserMessage
from streams.common.sink import Sink
from streams.messages.schemas import Rejection, encode_tombstone
from streams.pipeline.service_state import Feed

# The limit is per subscription, but all buffers reference the same messages, so it also bounds their total.
_MAX_BUFFERED_BYTES = 16_000_000
_POLL_TIMEOUT = 1  # seconds


class _Subscription:
    """An asynchronous iterator over batches of one feed's messages, with a bounded buffer."""

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self._buffer: list[UserMessage] = []
        self._buffered_bytes = 0  # After an overflow this stays above the limit.
        self._messages_added = asyncio.Event()

    def add_messages(self, messages: list[UserMessage], byte_count: int) -> None:
        """Buffer `messages`, whose total size is `byte_count`. An overflow discards the whole buffer."""
        self._buffered_bytes += byte_count
        if self._buffered_bytes > _MAX_BUFFERED_BYTES:
            self._buffer.clear()
        else:
            self._buffer += messages
        self._messages_added.set()

    def __aiter__(self) -> _Subscription:
        return self

    async def __anext__(self) -> list[UserMessage]:
        """Return the buffered messages. An overflow ends the iteration, so that no gap is silent."""
        with suppress(TimeoutError):  # An empty batch lets the caller detect a disconnected client.
            await asyncio.wait_for(self._messages_added.wait(), _POLL_TIMEOUT)
        if self._buffered_bytes > _MAX_BUFFERED_BYTES:
            raise StopAsyncIteration
        messages = self._buffer
        self._buffer = []
        self._buffered_bytes = 0
        self._messages_added.clear()
        return messages


class LocalSubscriptions:
    """A Sink and FeedSource that delivers messages to the wrapped `sink`, and then to its subscribers."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._subscriptions: set[_Subscription] = set()

    @asynccontextmanager
    async def subscribe(self, feed: Feed) -> AsyncIterator[AsyncIterator[list[UserMessage]]]:
        """Yield an iterator over batches of the messages that are delivered to `feed` from now on."""
        subscription = _Subscription(feed)
        self._subscriptions.add(subscription)
        try:
            yield subscription
        finally:
            self._subscriptions.remove(subscription)

    async def publish_lists(self, lists: list[OutgoingList]) -> None:
        """Deliver `lists`. Subscribers receive tombstones in their JSON form."""
        await self._sink.publish_lists(lists)
        if self._subscriptions:
            messages = [
                UserMessage(user_id, message or encode_tombstone(user_id, version))
                for user_id, version, message in lists
            ]
            self._broadcast_messages("recommendations", messages)

    async def send_notifications(self, notifications: list[UserMessage]) -> None:
        """Deliver `notifications` to the wrapped sink and to subscribers."""
        await self._sink.send_notifications(notifications)
        self._broadcast_messages("notifications", notifications)

    async def send_rejections(self, rejections: list[Rejection]) -> None:
        """Deliver `rejections` to the wrapped sink only, since they have no feed."""
        await self._sink.send_rejections(rejections)

    def _broadcast_messages(self, feed: Feed, messages: list[UserMessage]) -> None:
        byte_count = sum(len(user_message.message) for user_message in messages)
        for subscription in self._subscriptions:
            if subscription.feed == feed:
                subscription.add_messages(messages, byte_count)
