"""Construction of a ShardProcessor and its parts."""

from dataclasses import dataclass

from recommender.notification_settings import NotificationSettings
from recommender.policies.deferral import DeferralPolicy
from recommender.policies.refresh_scheduler import RefreshScheduler, ScanProgress
from store.core.leases import Lease
from store.event_log.log import EventLog
from streams.common.metrics import Metrics
from streams.common.sink import Sink
from streams.common.timing import PipelineTiming
from streams.replica.replica import Replica
from streams.shards.checkpoint import Checkpointer
from streams.shards.list_metrics import ListMetrics
from streams.shards.notifier import Notifier
from streams.shards.owned_users import OwnedUsers
from streams.shards.processor import ShardProcessor
from streams.shards.published_state import PublishedState
from streams.shards.publisher import InFlightLists, Publisher
from streams.shards.refresher import ListRefresher
from streams.shards.trainer import Trainer
from streams.shards.user_remover import UserRemover


@dataclass(frozen=True)
class ProcessorFactory:
    """The dependencies that all processors of one pipeline share."""

    log: EventLog
    sink: Sink
    metrics: Metrics
    in_flight_lists: InFlightLists
    settings: NotificationSettings
    timing: PipelineTiming
    serves_queries: bool

    def create_processor(self, lease: Lease, replica: Replica) -> ShardProcessor:
        """Return the processor of `lease`. `replica` must have applied the log up to `lease.head`."""
        index = replica.index
        timing = self.timing
        owned_users = OwnedUsers(index, lease.shards)
        published = PublishedState(index)
        publisher = Publisher(lease, self.sink, self.in_flight_lists)
        scheduler = RefreshScheduler(index)
        scan_progress = ScanProgress(scheduler)
        notifier = Notifier(
            lease, replica, published, scan_progress, self.sink, self.metrics, self.settings, timing
        )
        list_metrics = ListMetrics(index, published, self.metrics)
        changes = replica.subscribe(lease.saved_position, list_metrics.count_hits, timing)
        user_remover = UserRemover(lease, replica, owned_users, published, publisher)
        checkpointer = Checkpointer(lease, index, changes, owned_users, user_remover)
        refresher = ListRefresher(
            lease=lease,
            replica=replica,
            changes=changes,
            scheduler=scheduler,
            scan_progress=scan_progress,
            deferral=DeferralPolicy(compute_idle_timeout=timing.compute_idle_timeout),
            published=published,
            publisher=publisher,
            notifier=notifier,
            list_metrics=list_metrics,
            fills_ranking_cache=self.serves_queries,
        )
        trainer = None
        if owned_users.owns_items:
            trainer = Trainer(replica, self.log, lease.epoch, timing)
        return ShardProcessor(
            replica, changes, owned_users, checkpointer, refresher, publisher, notifier, trainer
        )
