"""Rules for which list changes trigger a notification, and the per-user frequency limits.

The pipeline applies these rules, and the notification benchmark replays them.
"""

from typing import NamedTuple, get_args

import numpy as np

from recommender.events import DAY, MAX_TIME, EventType
from recommender.index.index import Index
from recommender.native.arrays import Array
from recommender.notification_settings import NotificationReason, NotificationSettings
from recommender.ranking.result import Ranking
from recommender.reasons import BOUGHT_TOGETHER, NEIGHBOURS, NEW
from recommender.structures.vocabulary import UNKNOWN

NOTIFICATION_REASONS: tuple[NotificationReason, ...] = get_args(NotificationReason)
BACK_IN_STOCK = NOTIFICATION_REASONS.index("back_in_stock")
LAUNCH = NOTIFICATION_REASONS.index("launch")

_TOP_RANK_COUNT = 5  # A personalized entry qualifies only within this many ranks.
_LAUNCH_WINDOW = 7 * DAY
_RESTOCK_WINDOW = DAY
_ACTIVITY_WINDOW = 60 * DAY
_MIN_LAUNCH_STRENGTH = 0.5
_MIN_MATCH_STRENGTH = 1
# The activity-weighted scores that have strength 1.
_BLEND_STRONG_SCORE = 0.2
_PAPER_STRONG_SCORE = 0.5  # as a fraction of the highest rating
_FREQUENT_BUYER_PURCHASES = 100  # within _ACTIVITY_WINDOW; more than this raises a kNN score's strength

# One user's notifications, oldest first, as (item id, Unix milliseconds).
NotificationHistory = list[tuple[str, int]]


class NotificationCandidates(NamedTuple):
    """Parallel arrays of the ranking entries that qualify for a notification, each user's best first."""

    rows: Array
    items: Array
    reasons: Array  # indexes into NOTIFICATION_REASONS
    strengths: Array  # 1 is a strong match under the default `notify_strength`


def find_notification_candidates(
    index: Index, users: Array, ranking: Ranking, added_mask: Array, settings: NotificationSettings
) -> NotificationCandidates:
    """Return the entries of `ranking` that qualify for a notification, before any limit or cap.

    `users` holds the user index of each row. Only entries in `added_mask`, which are new to their list,
    can qualify.
    """
    is_personalized = (ranking.reasons == NEIGHBOURS) | (ranking.reasons == BOUGHT_TOGETHER)
    is_top_rank = np.arange(added_mask.shape[1]) < _TOP_RANK_COUNT
    top_match_mask = is_personalized & (ranking.scores > 0) & is_top_rank
    category_launch_mask = (ranking.reasons == NEW) & (ranking.causes != UNKNOWN)
    rows, ranks = np.nonzero(added_mask & (top_match_mask | category_launch_mask))
    if not len(rows):
        return NotificationCandidates(rows, rows, rows, np.zeros(0))

    items = ranking.items[rows, ranks]
    launch_times = index.get_catalogue_launch_times(items)
    restock_times = index.availability.get_restock_times(items, settings.notify_outage * DAY)
    is_top_match = top_match_mask[rows, ranks]
    strengths = _compute_strengths(index, users[rows], ranking.scores[rows, ranks])
    relative_strengths = strengths / settings.notify_strength
    is_recent_launch = (launch_times != MAX_TIME) & (launch_times > index.stream_time - _LAUNCH_WINDOW)
    is_recent_restock = restock_times > index.stream_time - _RESTOCK_WINDOW
    # In the order of NOTIFICATION_REASONS. The first condition that holds gives the reason.
    conditions = [
        is_top_match & is_recent_restock,
        is_recent_launch & (~is_top_match | (relative_strengths >= _MIN_LAUNCH_STRENGTH)),
        is_top_match & (relative_strengths >= _MIN_MATCH_STRENGTH),
    ]
    reasons = np.select(conditions, range(len(conditions)), UNKNOWN)
    has_reason = reasons != UNKNOWN
    return NotificationCandidates(
        rows[has_reason], items[has_reason], reasons[has_reason], strengths[has_reason]
    )


def try_extend_history(
    history: NotificationHistory, item_id: str, now: int, settings: NotificationSettings
) -> NotificationHistory | None:
    """Return `history` with a notification of `item_id` at `now`, or None if a per-user limit forbids it.

    `now` is in Unix milliseconds. Entries older than `settings.notify_item_gap` are dropped from the result.
    """
    if history:
        _, last_sent_at = history[-1]
        if now < last_sent_at + settings.notify_gap * DAY:
            return None
    item_gap = settings.notify_item_gap * DAY
    recent = [(sent_item_id, sent_at) for sent_item_id, sent_at in history if now < sent_at + item_gap]
    if any(sent_item_id == item_id for sent_item_id, _ in recent):
        return None
    return [*recent, (item_id, now)]


def _compute_strengths(index: Index, users: Array, scores: Array) -> Array:
    """Weight `scores` by the recent purchase counts of `users`, scaled so that 1 is a strong match.

    A score predicts which item a user would buy, and recent activity predicts whether they buy at all.
    """
    distinct_users, inverse = np.unique(users, return_inverse=True)
    interactions, lengths = index.get_interactions(distinct_users)
    is_recent = interactions["time"] > index.stream_time - _ACTIVITY_WINDOW
    is_recent_purchase = is_recent & (interactions["event_type"] == EventType.PURCHASE)
    user_positions = np.repeat(np.arange(len(distinct_users)), lengths)
    purchase_counts = np.bincount(user_positions, is_recent_purchase, len(distinct_users))[inverse]
    if index.settings.ranker == "blend":
        return np.asarray(scores * np.sqrt(purchase_counts) / _BLEND_STRONG_SCORE)

    # A kNN score is not a probability, and a unanimous vote is strong for any user: the weight is at least 1.
    relative_scores = scores / index.rating_table.max()
    activity_weights = np.sqrt(np.maximum(purchase_counts / _FREQUENT_BUYER_PURCHASES, 1))
    return np.asarray(relative_scores * activity_weights / _PAPER_STRONG_SCORE)
