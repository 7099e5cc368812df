"""Send notifications for items that enter a user's list, within the limits and caps, and at least once."""

import math
import time
import uuid
from collections import deque
from itertools import batched

import msgspec
import numpy as np

from recommender.events import DAY
from recommender.native.arrays import Array, ensure_capacity
from recommender.notification_settings import NotificationSettings
from recommender.policies.catalogue_filter import CatalogueChangeFilter
from recommender.policies.notifications import (
    NOTIFICATION_REASONS,
    NotificationHistory,
    find_notification_candidates,
    try_extend_history,
)
from recommender.policies.refresh_scheduler import ScanProgress
from recommender.ranking.result import Ranking
from store.core.leases import MAX_FIELDS_PER_WRITE, Lease
from store.tables.notification_caps import delete_ended_summaries
from store.tables.notifications import (
    UserMessage,
    clear_outbox,
    read_histories,
    read_outbox,
    store_notifications,
)
from streams.common.metrics import Metrics
from streams.common.sink import Sink
from streams.common.timing import PipelineTiming
from streams.messages.schemas import MAX_RECORD_BYTES, SCHEMA_VERSION, Notification
from streams.messages.timestamps import format_time
from streams.replica.replica import Replica
from streams.shards.candidate_pool import Candidate, CandidatePool
from streams.shards.candidate_validator import CandidateValidator
from streams.shards.published_state import PublishedState

_MAX_LAG_SECONDS = 60.0  # A candidate that lagging input delays for this long is discarded.
_STEPS_PER_DELAY = 2  # `send_due_notifications` works at most this often in each `notification_delay`.
_MAX_MESSAGE_BYTES = MAX_RECORD_BYTES // 2
_NEVER_RANKED = -(2**62)  # a backfill count that is never within the tolerance of the current one

_decode_notification = msgspec.json.Decoder(Notification).decode


class Notifier:
    """Moves candidates through a delay queue, a `CandidatePool` and the outbox, validating them at each."""

    def __init__(
        self,
        lease: Lease,
        replica: Replica,
        published: PublishedState,
        scan_progress: ScanProgress,
        sink: Sink,
        metrics: Metrics,
        settings: NotificationSettings,
        timing: PipelineTiming,
    ) -> None:
        self._timing = timing
        self._lease = lease
        self._replica = replica
        self._index = replica.index
        self._validator = CandidateValidator(replica, published)
        self._scan_progress = scan_progress
        self._sink = sink
        self._settings = settings
        self._backfill_counts: Array = np.zeros(0, np.int64)  # by user, as of their last ranking
        self._catalogue_filter = CatalogueChangeFilter(replica.index)
        self._delay_queue: deque[Candidate] = deque()
        self._pool = CandidatePool(
            lease, replica.index, settings, timing, metrics, self._validator.is_candidate_valid
        )
        # In seconds of `time.monotonic`.
        self._last_step_at = -math.inf
        self._caught_up_at = time.monotonic()

    @property
    def has_candidates(self) -> bool:
        """Whether any candidate is undecided."""
        return bool(self._delay_queue or self._pool)

    def queue_candidates(
        self,
        ranking: Ranking,
        users: Array,
        added_mask: Array,
        has_new_events: Array,
        has_ineligible_item: Array,
    ) -> Array:
        """Queue the candidates in `ranking` that no backfill or feed reload caused. Return the rows of all.

        `added_mask` marks the items that are new to each list. `has_new_events` marks the `users` who have
        had events since their previous ranking, and `has_ineligible_item` those whose published list has one.
        """
        if not self._settings.notify:
            return users[:0]
        detector = self._replica.backfill_detector
        candidates = find_notification_candidates(self._index, users, ranking, added_mask, self._settings)
        self._backfill_counts = ensure_capacity(self._backfill_counts, len(self._index.users), _NEVER_RANKED)

        # For a user with new events, those must be live purchases after the last import. For any other
        # user, there must have been no backfill since their previous ranking.
        has_no_backfill = self._validator.has_no_backfill_since(self._backfill_counts[users])
        is_after_import = self._replica.has_changed_since(users, detector.last_import_position)
        has_live_purchase = (detector.live_sent_at[users] > 0) & is_after_import
        is_live = np.where(has_new_events, has_live_purchase, has_no_backfill)[candidates.rows]
        launch_times = self._index.get_launch_times(candidates.items)
        is_live_launch = detector.is_live_launch(self._backfill_counts[users[candidates.rows]], launch_times)
        is_live |= is_live_launch & (candidates.reasons == NOTIFICATION_REASONS.index("launch"))
        self._backfill_counts[users] = detector.backfill_count

        is_refill = has_ineligible_item & ~has_new_events
        is_queued = is_live & self._catalogue_filter.filter_candidates(users, candidates, is_refill)
        columns = (users[candidates.rows], candidates.items, candidates.reasons, candidates.strengths)
        for user, item, reason, strength in zip(
            *(column[is_queued].tolist() for column in columns), strict=True
        ):
            candidate = Candidate(
                user=user,
                item=item,
                reason=reason,
                strength=strength,
                queued_at=time.monotonic(),
                position=self._replica.position,
                scanned_position=self._scan_progress.scanned_position,
                backfill_count=detector.backfill_count,
            )
            self._delay_queue.append(candidate)
        return candidates.rows

    async def send_due_notifications(self) -> None:
        """Move the candidates whose delay has passed to the pool, and send those that the pool grants."""
        now = time.monotonic()
        step_period = self._timing.notification_delay / _STEPS_PER_DELAY
        if not self._settings.notify or now < self._last_step_at + step_period:
            return

        # 1. Wait while input is lagging, because unread events may invalidate a candidate.
        expired_at = now - _MAX_LAG_SECONDS
        while self._delay_queue and self._delay_queue[0].queued_at <= expired_at:
            self._delay_queue.popleft()
        if self._caught_up_at <= expired_at:
            self._pool.clear()
        if self._replica.is_lagging:
            return
        self._last_step_at = now

        # 2. Pool the candidates that the per-user limits allow, so that no other takes a share of the caps.
        for chunk in batched(self._pop_due_candidates(), MAX_FIELDS_PER_WRITE, strict=False):
            for candidate, _, _ in await self._apply_user_limits(chunk):
                self._pool.add_candidate(candidate)

        # 3. Tell the other workers what is pooled. It does not yet cover the scans of delayed candidates.
        scanned_position = self._scan_progress.scanned_position
        if self._delay_queue:
            scanned_position = self._delay_queue[0].scanned_position
        await self._pool.store_summary(scanned_position)

        # 4. Charge the caps, and then send. A crash between the two sends fewer, and never more.
        granted = await self._pool.pop_granted_candidates(scanned_position, self._replica.store_time)
        for chunk in batched(granted, MAX_FIELDS_PER_WRITE, strict=False):
            await self._send_candidates(chunk)
        self._caught_up_at = time.monotonic()

    async def resend_pending(self) -> None:
        """Deliver the notifications that a previous owner left in the outbox, and delete its summary."""
        async for notifications in read_outbox(self._lease):
            await self._deliver_notifications(notifications)
        await delete_ended_summaries(self._lease)

    def _pop_due_candidates(self) -> list[Candidate]:
        """Dequeue and return the candidates whose delay has passed."""
        due_at = time.monotonic() - self._timing.notification_delay
        due_candidates = []
        while self._delay_queue and self._delay_queue[0].queued_at <= due_at:
            due_candidates.append(self._delay_queue.popleft())
        return due_candidates

    async def _apply_user_limits(
        self, candidates: tuple[Candidate, ...]
    ) -> list[tuple[Candidate, str, NotificationHistory]]:
        """Return the valid `candidates` within their users' limits, with the user id and the new history."""
        user_ids = self._index.users.ids[[candidate.user for candidate in candidates]].tolist()
        histories = await read_histories(self._lease.store, user_ids)
        allowed = []
        for candidate, user_id, history in zip(candidates, user_ids, histories, strict=True):
            item_id = self._index.items.ids[candidate.item]
            new_history = try_extend_history(history, item_id, self._replica.store_time, self._settings)
            if new_history and self._validator.is_candidate_valid(candidate):
                allowed.append((candidate, user_id, new_history))
        return allowed

    async def _send_candidates(self, candidates: tuple[Candidate, ...]) -> None:
        """Store and deliver notifications for `candidates`, whose users are distinct."""
        notifications = []
        histories = []
        for candidate, user_id, history in await self._apply_user_limits(candidates):
            notifications.append(UserMessage(user_id, self._encode_message(user_id, candidate)))
            histories.append(history)
        if notifications:
            # The history and the message are stored atomically before sending, so a crash can only
            # duplicate this message, with the same `notification_id`.
            await store_notifications(self._lease, notifications, histories)
            await self._deliver_notifications(notifications)

    async def _deliver_notifications(self, notifications: list[UserMessage]) -> None:
        """Send those of `notifications` that are still valid, and then clear all of them from the outbox."""
        valid_notifications = [
            notification
            for notification in notifications
            if self._validator.is_message_valid(_decode_notification(notification.message))
        ]
        if valid_notifications:
            await self._sink.send_notifications(valid_notifications)
        await clear_outbox(self._lease, notifications)

    def _encode_message(self, user_id: str, candidate: Candidate) -> bytes:
        item_id = self._index.items.ids[candidate.item]
        catalogue = self._index.catalogue
        now = self._replica.store_time
        message = Notification(
            notification_id=str(uuid.uuid4()),
            user_id=user_id,
            item_id=item_id,
            title=catalogue.get_value(item_id, "title"),
            attributes=catalogue.get_attributes(item_id),
            reason=NOTIFICATION_REASONS[candidate.reason],
            as_of=format_time(self._index.stream_time),
            expires_at=format_time(now + round(self._settings.notify_expiry * DAY)),
            schema_version=SCHEMA_VERSION,
        )
        # Kafka would reject an oversized message on every retry.
        if len(msgspec.json.encode(message)) > _MAX_MESSAGE_BYTES:
            message.title = None
            message.attributes = {}
        return msgspec.json.encode(message)
