"""Read the state that no documented interface exposes. The tests here use no other internals.

When internals change, adapt these functions and keep their output. Never edit `format_1/`:
release 0.1.0 wrote it, with the generator in the commit that added it.
"""

import asyncio
import base64
from collections import deque

from recommender.blend.serialization import FORMAT_1_BYTE_COUNT
from recommender.events import EventType
from recommender.index.availability import OUTAGE_FIELD
from recommender.index.catalogue import ATTRIBUTE_PREFIX
from store.core.store import open_store
from store.embedded.server import attach_or_start_redis
from store.event_log.log import EventLog
from store.tables.notifications import read_histories
from store.tables.rows import inspect_user
from streams.replica.replica import Replica


def load_store(data_directory, user_ids, partitions):
    """Load the store as a worker does at startup, and return its state as JSON values."""

    async def load_state(url):
        async with open_store(url, "freshrec", create=False) as store:
            log = EventLog(store)
            replica = await Replica.load(store)
            head = await log.get_head_position()
            while replica.position < head:
                await replica.apply_entries(deque(await replica.reader.read(replica.position)))
            async with replica.guarded_ranker.lock() as locked:
                weights = locked.trainable.dump_weights()[:FORMAT_1_BYTE_COUNT] if locked.trainable else b""
            await replica.reader.release(0)  # Position 0 trims nothing.
            histories = await read_histories(store, user_ids)
            return {
                "events": {user_id: get_events(replica.index, user_id) for user_id in user_ids},
                "items": get_items(replica.index),
                "weights": base64.b64encode(weights).decode(),
                "inspections": {user_id: await inspect_user(store, user_id) for user_id in user_ids},
                "notifications": {
                    user_id: list(map(list, history))
                    for user_id, history in zip(user_ids, histories, strict=True)
                },
                "topic_marks": {
                    partition: (await log.get_partition_offset(partition))[1] for partition in partitions
                },
            }

    with attach_or_start_redis(data_directory) as url:
        return asyncio.run(load_state(url))


def get_events(index, user_id):
    """Return the user's sorted `[item_id, milliseconds, "purchase" or "refund"]` entries."""
    users = index.users.get_indexes([user_id])
    interactions = (
        index.get_interactions(users)[0][["item", "time", "event_type"]].tolist() if users[0] >= 0 else []
    )
    return sorted(
        [index.items.ids[item], time_ms, EventType(event_type).name.lower()]
        for item, time_ms, event_type in interactions
    )


def get_items(index):
    """Return `{item_id: {field: [milliseconds of the update, value]}}`."""
    items = {}
    for item_id, fields in index.catalogue.items():
        items[item_id] = {}
        for name, (timestamp, _, value) in sorted(fields.items(), key=lambda field: field[1].time):
            if name.startswith(ATTRIBUTE_PREFIX):
                items[item_id]["attributes"] = [timestamp, index.catalogue.get_attributes(item_id)]
            elif name != OUTAGE_FIELD:
                items[item_id][name] = [timestamp, value]
    return items
