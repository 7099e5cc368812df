"""Online training. One worker trains `blend` and appends its weights to the log for all the others."""

import time
from functools import partial

from recommender.blend.training_queue import MAX_BASKETS_ON_IMPORT
from store.event_log.log import EventLog
from streams.common.timing import PipelineTiming
from streams.replica.replica import Replica

_BASKETS_PER_BATCH = 32
_BUSY_TRAINING_PERIOD = 0.25  # Seconds between batches while input is not idle; a sample is sufficient.
# The rest of an import may arrive during training on its first part.
_MAX_BASKETS_PER_RUN = 2 * MAX_BASKETS_ON_IMPORT


class Trainer:
    """Trains the replica's ranker in runs of one or more batches, and shares the weights after each run."""

    def __init__(self, replica: Replica, log: EventLog, epoch: int, timing: PipelineTiming) -> None:
        """`epoch` is that of the lease on ITEM_SHARD, and fences the appends to `log`."""
        self._replica = replica
        self._log = log
        self._epoch = epoch
        self._timing = timing
        self._run_started_at = 0.0
        self._has_run_timed_out = False
        self._next_batch_at = 0.0
        # Baskets that the weights in the log include, and baskets trained on since.
        self._shared_basket_count = 0
        self._unshared_basket_count = 0

    @property
    def is_training(self) -> bool:
        """Whether a run is in progress, so that the local weights are ahead of those in the log."""
        return self._unshared_basket_count > 0

    async def train_batch(self, *, is_idle: bool) -> None:
        """Train on one batch if it is due. `is_training` then tells whether the run continues.

        A run has several batches only if `is_idle`, or during the initial training.
        """
        replica = self._replica
        is_initial = (
            self._shared_basket_count < self._timing.initial_basket_count and not self._has_run_timed_out
        )
        is_eager = (is_idle or is_initial) and not replica.is_lagging
        is_due = replica.guarded_ranker.has_training_examples and (
            is_eager or time.monotonic() >= self._next_batch_at
        )
        # The partitions of a backlog are not aligned in time, so no run starts until it ends.
        if not self.is_training and (replica.is_lagging or not is_due):
            return
        if not self.is_training:
            self._run_started_at = time.monotonic()
        basket_count = await replica.guarded_ranker.train(_BASKETS_PER_BATCH, MAX_BASKETS_ON_IMPORT)
        self._unshared_basket_count += basket_count
        is_full_batch = basket_count == _BASKETS_PER_BATCH
        if is_eager and is_full_batch and self._unshared_basket_count < _MAX_BASKETS_PER_RUN:
            if is_idle or time.monotonic() < self._run_started_at + self._timing.initial_training_timeout:
                return
            self._has_run_timed_out = True
        if self._unshared_basket_count:
            await replica.guarded_ranker.share_weights(partial(self._log.append_weights, epoch=self._epoch))
        self._shared_basket_count += self._unshared_basket_count
        self._unshared_basket_count = 0
        self._next_batch_at = time.monotonic() + _BUSY_TRAINING_PERIOD
