"""The pipeline's internal timeouts. They are not user settings; tests pass other values."""

from collections.abc import Callable
from dataclasses import dataclass

from recommender.policies.deferral import compute_idle_timeout


@dataclass
class PipelineTiming:
    """Durations are in seconds."""

    # A shorter backlog is read to its end before any list is computed.
    backlog_timeout: float = 2.0
    # A notification waits for the rest of a basket, which may contain its item.
    notification_delay: float = 1.0
    # An item's candidates are collected until every worker has ranked all its users, but no longer than this.
    notification_collection_timeout: float = 300.0
    # A large account is saved and ranked at most once in this period.
    large_account_period: float = 1.0
    watchdog_check_period: float = 1.0
    # Lists wait for training on this many baskets, or those of an imported history would be published twice.
    initial_basket_count: int = 1000
    # While events keep arriving, lists wait no longer than this for that training.
    initial_training_timeout: float = 10.0
    # From the number of lists that a flush could publish to the time without input that precedes it.
    compute_idle_timeout: Callable[[int], float] = compute_idle_timeout
