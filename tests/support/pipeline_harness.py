"""Event builders, and a pipeline that runs in the test's process against a real Redis.

Event times are in Unix seconds.
"""

import asyncio
import json
from contextlib import AsyncExitStack

from store.core.leases import SHARD_COUNT
from store.core.store import open_store
from store.tables.rows import inspect_user
from store.tables.settings import SharedSettings
from streams.common.concurrency import cancel_tasks
from streams.common.metrics import Metrics
from streams.common.settings import StreamSettings
from streams.common.timing import PipelineTiming
from streams.messages.record_batch import RecordBatch
from streams.messages.timestamps import get_wall_time_ms
from streams.pipeline.pipeline import Pipeline
from streams.replica.replica import Replica
from streams.runtime.settings_merger import SettingsMerger
from streams.shards.publisher import InFlightLists

DAY = 86_400
T0 = 1_700_000_000  # 2023-11-14T22:13:20Z, the default event time
ALL_SHARDS = list(range(SHARD_COUNT))
FILLER_ITEMS = [f"filler-{index:02}" for index in range(30)]  # enough items to fill any list, in id order

_TIMEOUT = 30


def make_purchase(user_id, *item_ids, at=T0):
    """Return a purchase of `item_ids` by `user_id` at time `at`."""
    return {"user_id": user_id, "item_ids": list(item_ids), "timestamp": at}


def make_undated_purchase(user_id, *item_ids):
    """Return a purchase with no timestamp, which therefore takes the time of its record or request."""
    return {"user_id": user_id, "item_ids": list(item_ids)}


def make_refund(user_id, item_id, at):
    """Return a refund of `item_id` to `user_id` at time `at`."""
    return {"type": "refund", "user_id": user_id, "item_id": item_id, "timestamp": at}


def make_erasure(user_id, at):
    """Return an erasure of the events of `user_id` up to time `at`."""
    return {"type": "erase", "user_id": user_id, "timestamp": at}


def make_launch(item_id, at):
    """Return an item event that sets the launch time of `item_id` to `at`."""
    return {"item_id": item_id, "launched_at": at}


def make_batch(kind, events, is_lagging=False):
    """Return a `RecordBatch` of `events`. Bytes and None are used unchanged, and anything else as JSON."""
    values = [
        event if event is None or isinstance(event, bytes) else json.dumps(event).encode() for event in events
    ]
    return RecordBatch(
        kind=kind,
        topic=kind,
        partition=0,
        values=values,
        offsets=range(len(values)),
        timestamps=[get_wall_time_ms()] * len(values),
        is_lagging=is_lagging,
    )


def get_item_ids(message):
    """Return the item ids of a list `message`, in rank order."""
    return [item["item_id"] for item in message["items"]]


def get_order_lines(events):
    """Return the interactions in parsed `events` as (user_id, item_id, time_ms, event_type)."""
    return [
        (events.user_ids[user], events.item_ids[item], time_ms, event_type)
        for user, item, time_ms, event_type in events.lines[["user", "item", "time", "event_type"]].tolist()
    ]


def drop_list(user_state):
    """Return an inspected `user_state` without its list, whose version differs between stores."""
    return user_state and user_state | {"list": None}


async def poll_until(predicate, timeout=_TIMEOUT, interval=0.01):
    """Call `predicate` every `interval` seconds until it is true. Raise TimeoutError after `timeout`."""
    async with asyncio.timeout(timeout):
        while not predicate():
            await asyncio.sleep(interval)


class PipelineHarness:
    """A pipeline on the store at `url` and `prefix`, and the `Sink` that collects its output."""

    def __init__(self, url, prefix):
        self.url = url
        self.prefix = prefix
        self.published = []  # decoded list messages; a tombstone has only user_id and version
        self.notifications = []  # decoded notification messages
        self.rejections = []
        self.timing = PipelineTiming()
        self.store = None
        self.pipeline = None
        self._exit_stack = AsyncExitStack()
        self._tasks = []

    async def start(
        self,
        *,
        pinned_time=None,
        advance_with_wall_clock=False,
        shards=ALL_SHARDS,
        scrub_period=3600,
        notification_settings=None,
        **shared_settings,
    ):
        """Start a pipeline that owns `shards`. A running one is cancelled without draining, as in a crash.

        `pinned_time` fixes the stream time, in Unix seconds. `notification_settings` is a dict of
        `NotificationSettings` fields, and `shared_settings` are `SharedSettings` fields.
        """
        await self.stop()
        self.store = await self._exit_stack.enter_async_context(open_store(self.url, self.prefix))
        defaults = {"ranker": "paper", "at": pinned_time and pinned_time * 1000}
        given_values = SharedSettings(**(defaults | shared_settings)).model_dump(mode="json")
        await SettingsMerger(given_values).apply_settings(self.store)
        stream_settings = StreamSettings(
            refresh_period=0.001, scrub_period=scrub_period, **(notification_settings or {})
        )
        self.pipeline = Pipeline(
            stream_settings,
            await Replica.load(self.store),
            self,
            Metrics(),
            InFlightLists(),
            serves_queries=True,
            timing=self.timing,
            advance_with_wall_clock=advance_with_wall_clock,
        )
        self._tasks = [asyncio.create_task(loop) for loop in self.pipeline.create_loops()]
        await self.pipeline.set_lagging("input", False)
        await self.pipeline.shard_manager.assign_shards(shards)

    async def dump_weights(self):
        """Return the weights that the replica's ranker has now."""
        async with self.pipeline.replica.guarded_ranker.lock() as locked:
            return locked.trainable.dump_weights()

    async def stop(self):
        """Cancel the pipeline's tasks and close the store."""
        await cancel_tasks(self._tasks)
        await self._exit_stack.aclose()

    async def trim_log(self):
        """Trim the event log and deregister this pipeline's reader, as a worker does at shutdown."""
        replica = self.pipeline.replica
        await replica.reader.release(replica.position)

    async def ingest(self, *events, kind="purchases", is_lagging=False, partition="input"):
        """Append `events` to the log as one batch of `partition`, without waiting for them to be applied."""
        await self.pipeline.ingest_batches({partition: make_batch(kind, events, is_lagging)})

    async def send(self, *events, kind="purchases"):
        """Ingest `events`, and wait until the pipeline is idle."""
        await self.ingest(*events, kind=kind)
        await self.wait_until_idle()

    async def wait_until_idle(self):
        """Wait until all events are stored and all lists delivered. Re-raise any pipeline task's error."""
        idle_task = asyncio.create_task(self.pipeline.wait_until_idle())
        finished_tasks = await _wait_for_first([idle_task, *self._tasks])
        idle_task.cancel()
        assert finished_tasks, f"The pipeline was not idle within {_TIMEOUT} s."
        for task in finished_tasks:
            task.result()

    async def wait_for_failure(self):
        """Wait until a pipeline task ends, and re-raise its error."""
        for task in await _wait_for_first(self._tasks):
            task.result()

    async def inspect_user(self, user_id):
        """Return the stored state of `user_id`, or None if there is none."""
        return await inspect_user(self.store, user_id)

    async def get_ratings(self, user_id):
        """Return the stored ratings of `user_id`, by item id."""
        user_state = await self.inspect_user(user_id)
        return user_state["ratings"]

    def get_latest_message(self, user_id):
        """Return the highest version among the messages published for `user_id`."""
        messages = [message for message in self.published if message["user_id"] == user_id]
        return max(messages, key=lambda message: message["version"])

    def get_list(self, user_id):
        """Return the item ids of the latest list published for `user_id`."""
        return get_item_ids(self.get_latest_message(user_id))

    # The `Sink` protocol.

    async def publish_lists(self, lists):
        for user_id, version, message in lists:
            tombstone = {"user_id": user_id, "version": version}
            self.published.append(json.loads(message) if message else tombstone)

    async def send_notifications(self, notifications):
        self.notifications += [json.loads(notification.message) for notification in notifications]

    async def send_rejections(self, rejections):
        self.rejections += rejections


async def _wait_for_first(tasks):
    """Return the finished `tasks` once there is one, or an empty set after the timeout."""
    finished_tasks, _ = await asyncio.wait(tasks, timeout=_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
    return finished_tasks
