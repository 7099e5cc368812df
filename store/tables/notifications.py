"""Each user's notification history, and the outbox: notifications not yet confirmed as delivered."""

from collections.abc import AsyncIterator
from typing import NamedTuple

import orjson

from recommender.policies.notifications import NotificationHistory
from store.core.leases import Lease, WriteBatch, compute_shard
from store.core.scan import scan_hash
from store.core.store import Store


class UserMessage(NamedTuple):
    """An encoded JSON message, and the user that it is for."""

    user_id: str
    message: bytes


async def read_histories(store: Store, user_ids: list[str]) -> list[NotificationHistory]:
    """Return the history of each of `user_ids`, which is empty for a user who was never notified."""
    values = await store.redis.hmget(store.keys.notified, user_ids)
    return [list(map(tuple, orjson.loads(value or b"[]"))) for value in values]


async def store_notifications(
    lease: Lease, notifications: list[UserMessage], histories: list[NotificationHistory]
) -> None:
    """Atomically add `notifications` to the outbox and replace their users' `histories`, under `lease`."""
    writes = WriteBatch(lease.store)
    user_ids = [notification.user_id for notification in notifications]
    writes.set(lease.store.keys.notified, user_ids, map(orjson.dumps, histories))
    writes.set(lease.store.keys.outbox, user_ids, [notification.message for notification in notifications])
    await lease.write(writes)


async def clear_outbox(lease: Lease, notifications: list[UserMessage]) -> None:
    """Delete `notifications` from the outbox, under `lease`."""
    writes = WriteBatch(lease.store)
    writes.delete(lease.store.keys.outbox, [notification.user_id for notification in notifications])
    await lease.write(writes)


async def read_outbox(lease: Lease) -> AsyncIterator[list[UserMessage]]:
    """Yield the outbox's notifications for the shards of `lease`, in chunks that may be empty."""
    shards = set(lease.shards)
    async for page in scan_hash(lease.store, lease.store.keys.outbox):
        notifications = (UserMessage(user_id.decode(), message) for user_id, message in page.items())
        yield [
            notification for notification in notifications if compute_shard(notification.user_id) in shards
        ]
