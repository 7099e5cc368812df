"""Rank the next batch of users, and publish their changed lists, neighbours and notifications."""

from dataclasses import dataclass, field
from functools import partial

from recommender.index.index import Index
from recommender.native.arrays import Array
from recommender.policies.deferral import DeferralPolicy
from recommender.policies.refresh_scheduler import RefreshScheduler, ScanProgress
from recommender.ranking.result import Ranking, to_unpadded_lists
from store.core.leases import Lease, WriteBatch
from store.tables.rows import write_neighbours
from streams.replica.change_subscription import ChangeSubscription
from streams.replica.replica import Replica
from streams.shards.batch_sizer import BatchSizer
from streams.shards.list_metrics import ListMetrics
from streams.shards.notifier import Notifier
from streams.shards.published_state import PublishedState
from streams.shards.publisher import Publisher


@dataclass(eq=False)
class ListRefresher:
    """Refreshes the lists of one lease's users, in the order that `scheduler` selects them."""

    lease: Lease
    replica: Replica
    changes: ChangeSubscription
    scheduler: RefreshScheduler
    scan_progress: ScanProgress
    deferral: DeferralPolicy
    published: PublishedState
    publisher: Publisher
    notifier: Notifier
    list_metrics: ListMetrics
    fills_ranking_cache: bool  # for on-demand queries
    batch_sizer: BatchSizer = field(default_factory=BatchSizer)

    @property
    def has_due_users(self) -> bool:
        """Whether `refresh_batch` may have users to rank now."""
        return self.scheduler.has_due_users

    @property
    def has_deferred_work(self) -> bool:
        """Whether minor list changes or notifications are due later."""
        return self.deferral.deferred_count > 0 or self.notifier.has_candidates

    @property
    def seconds_until_idle(self) -> float:
        """The time until input counts as idle if no event arrives. It is negative once input is idle."""
        return self.deferral.compute_seconds_until_idle(self.replica.last_event_at)

    @property
    def list_memory_bytes(self) -> int:
        """The memory that the published lists, the neighbours and the ranking cache use."""
        return self.published.nbytes + self.deferral.nbytes + self.replica.guarded_ranker.cache_bytes

    def add_users(self, is_owned: Array) -> None:
        """Register the index's next `len(is_owned)` users."""
        self.scheduler.add_users(is_owned)
        self.published.ensure_capacity(self.scheduler.user_count)
        self.deferral.set_user_count(self.scheduler.user_count)

    def compute_list_ages(self) -> Array:
        """Return the seconds since each owned list was last known to be current."""
        stale_users, list_count = self.scheduler.find_stale_users(self.deferral.deferred_mask)
        return self.list_metrics.compute_list_ages(stale_users, list_count)

    async def refresh_batch(self, *, is_idle: bool) -> None:
        """Rank one batch of users, and start publishing the result. The batch is larger if `is_idle`."""
        position = self.replica.position
        is_flushing = self._flush_if_idle()
        if len(referring_users := self.published.find_users_after_ban()):
            self.scheduler.mark_affected(referring_users)
        users, is_from_full_scan = self.scheduler.pop_batch(
            self.published.items,
            self.published.neighbours,
            self.batch_sizer.touched_limit,
            partial(self.batch_sizer.compute_scan_limit, is_idle=is_idle),
        )
        await self.published.load_stored_lists(self.lease, users)
        if len(users):
            is_ranked, ranking, cpu_seconds = await self.replica.guarded_ranker.rank_users(
                users, fill_cache=self.fills_ranking_cache
            )
            users = users[is_ranked]
            self.list_metrics.record_ranking(users, cpu_seconds)
            has_recent_query = self.replica.guarded_ranker.has_recent_query
            self.batch_sizer.record_batch(len(users), cpu_seconds, has_recent_query=has_recent_query)
            await self._publish_ranking(users, ranking, is_from_full_scan[is_ranked], is_flushing)
        self.scan_progress.record_batch(position)

        is_scan_complete = not (self.scheduler.has_due_users or self.changes.has_changes)
        if is_scan_complete and self.deferral.record_scan_end(self.replica.last_event_at):
            self._flush_if_idle()
        if not self.scheduler.has_due_users and not self.deferral.deferred_count:
            self.list_metrics.record_all_current()

    def _flush_if_idle(self) -> bool:
        """Reschedule the deferred users if the policy allows a flush, and return whether it does."""
        is_flushing = self.deferral.try_start_flush(is_idle=self.seconds_until_idle <= 0)
        if is_flushing and self.deferral.deferred_count:
            self.scheduler.mark_stale(self.deferral.pop_deferred_users())
        return is_flushing

    async def _publish_ranking(
        self, users: Array, ranking: Ranking, is_from_full_scan: Array, is_flushing: bool
    ) -> None:
        # There is no await until the messages are built, so the index still matches `ranking`.
        has_new_events = self.changes.clear_new_events(users)
        writes = self._build_neighbour_writes(self.replica.index, users, ranking)
        sent_at = self.replica.backfill_detector.live_sent_at[users[has_new_events]]
        is_changed, added_mask = self.published.compare_lists(users, ranking)
        has_ineligible_item = self.published.has_ineligible_item(users)
        has_banned_cause = self.published.has_banned_cause(users)
        is_changed |= has_banned_cause
        candidate_rows = self.notifier.queue_candidates(
            ranking, users, added_mask, has_new_events, has_ineligible_item
        )

        # These lists never wait: those of touched users and affected users, those that name a withdrawn item,
        # and those with a notification candidate.
        may_defer = is_changed & is_from_full_scan & ~has_ineligible_item & ~has_banned_cause
        may_defer[candidate_rows] = False
        is_deferred = self.deferral.defer_minor_changes(
            users, may_defer, self.published.items[users], ranking.items, is_flushing=is_flushing
        )
        is_due = is_changed & ~is_deferred
        self.deferral.record_published(users[is_due])
        lists = self.published.replace_lists(
            users[is_due], ranking.select_rows(is_due), added_mask[is_due], self.replica.store_time
        )
        await self.publisher.start_publishing(
            lists, writes, partial(self.list_metrics.record_delivery, sent_at)
        )

    def _build_neighbour_writes(self, index: Index, users: Array, ranking: Ranking) -> WriteBatch:
        """Record the neighbours in `ranking` as stored, and return the writes for those that changed."""
        writes = WriteBatch(self.lease.store)
        user_ids = index.users.ids
        is_changed = self.published.replace_neighbours(users, ranking)
        neighbours = ranking.neighbours[is_changed]
        columns = to_unpadded_lists(neighbours, user_ids[neighbours], ranking.similarities[is_changed])
        write_neighbours(self.lease.store, writes, user_ids[users[is_changed]].tolist(), *columns)
        return writes
