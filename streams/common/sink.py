"""The output interface of the pipeline."""

from typing import Protocol

from store.tables.lists import OutgoingList
from store.tables.notifications import UserMessage
from streams.messages.schemas import Rejection


class Sink(Protocol):
    """The destination of the pipeline's messages.

    Each method must return only after all its messages are delivered: the caller then records them as sent.
    """

    async def publish_lists(self, lists: list[OutgoingList]) -> None:
        """Deliver `lists`. One whose `message` is None is a tombstone."""

    async def send_notifications(self, notifications: list[UserMessage]) -> None:
        """Deliver the JSON-encoded `notifications`."""

    async def send_rejections(self, rejections: list[Rejection]) -> None:
        """Deliver `rejections`."""
