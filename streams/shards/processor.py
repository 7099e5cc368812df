"""The work under one lease: checkpoint the changes of its shards, train, and refresh their users' lists."""

from dataclasses import dataclass

from recommender.structures.vocabulary import UNKNOWN
from streams.replica.change_subscription import ChangeSubscription
from streams.replica.replica import Replica
from streams.shards.checkpoint import Checkpointer
from streams.shards.notifier import Notifier
from streams.shards.owned_users import OwnedUsers
from streams.shards.publisher import Publisher
from streams.shards.refresher import ListRefresher
from streams.shards.trainer import Trainer


@dataclass(eq=False)
class ShardProcessor:
    """Passes the replica's changes to `checkpointer` and `refresher`, and runs them in rounds.

    Invariants:

    - The replica may apply log entries during any await.
    - At most one publish is in progress, so each user's lists are sent in version order.
    - Every write is checked against the lease. After FencedError the processor must be discarded.
    """

    replica: Replica
    changes: ChangeSubscription
    owned_users: OwnedUsers
    checkpointer: Checkpointer
    refresher: ListRefresher
    publisher: Publisher
    notifier: Notifier
    trainer: Trainer | None  # Only one worker trains.

    @property
    def has_work(self) -> bool:
        """Whether `run_round` has something to do now."""
        if self.changes.has_changes or self.checkpointer.has_unsaved_changes:
            return True
        is_training = self.trainer is not None and self.trainer.is_training
        return self._can_rank and (is_training or self.refresher.has_due_users)

    @property
    def has_deferred_work(self) -> bool:
        """Whether minor list changes, large accounts, notifications or training examples are due later."""
        can_train = (
            self.trainer is not None and self._can_rank and self.replica.guarded_ranker.has_training_examples
        )
        return self.refresher.has_deferred_work or self.changes.has_deferred_users or can_train

    @property
    def _can_rank(self) -> bool:
        return self.replica.index.stream_time != 0 and not self.replica.is_recovering

    async def run_round(self) -> None:
        """Write one checkpoint, train on one batch of baskets if due, and refresh one batch of users.

        The batch's lists may still be in delivery on return; see `Publisher.wait_until_published`.
        """
        # 1. Write the changed interactions, rows and items.
        self._collect_changes()
        is_recovering = self.replica.is_recovering
        position = await self.checkpointer.write_changes()

        # 2. Once per lease, resend the pending messages, which enables delivery. Step 1 has replaced the
        #    pending lists of deleted users with tombstones. Nothing is sent while the store is recovering.
        if not self.publisher.is_delivery_enabled and not is_recovering:
            await self.publisher.resend_pending(self._has_interactions)
            await self.notifier.resend_pending()

        # 3. Commit the log position. After a failure at an earlier step, the next owner repeats the work
        #    from the previous position, and every step is safe to repeat.
        await self.checkpointer.commit_position(
            position, is_busy=self._can_rank and self.refresher.has_due_users
        )
        if not self._can_rank or not self.publisher.is_delivery_enabled:
            return

        # 4. Send the notifications whose delay has passed.
        await self.notifier.send_due_notifications()

        # 5. Train. Lists wait for a run of several batches to end.
        is_idle = self.refresher.seconds_until_idle <= 0
        if self.trainer is None:
            await self.replica.guarded_ranker.discard_training_examples()
        else:
            await self.trainer.train_batch(is_idle=is_idle)
            if self.trainer.is_training:
                return

        # 6. Rank and publish, including the users whose events arrived during this round.
        self._collect_changes()
        await self.refresher.refresh_batch(is_idle=is_idle)

    def _collect_changes(self) -> None:
        """Drain the replica's changes into the next checkpoint and the refresh schedule."""
        new_users = slice(self.refresher.scheduler.user_count, len(self.replica.index.users))
        if new_users.stop > new_users.start:
            self.refresher.add_users(self.owned_users.compute_mask(new_users))
        touched_users, changed_rows = self.changes.drain_users()
        self.checkpointer.record_changes(touched_users, changed_rows)
        self.refresher.scheduler.record_changes(self.owned_users.select(touched_users), changed_rows)

    def _has_interactions(self, user_id: str) -> bool:
        index = self.replica.index
        users = index.users.get_indexes([user_id])
        return bool(users[0] != UNKNOWN and index.has_interactions(users)[0])
