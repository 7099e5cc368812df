"""The table of the model's features. Feature indexes, counts and prior weights all derive from it.

To add a feature, add an entry to `_FEATURE_TABLE` and compute its value in `features.py`.
Stored weights are matched by name, so give a feature a new name when its meaning or scale changes.
"""

from enum import IntEnum
from typing import NamedTuple


class FeatureKind(IntEnum):
    """What a feature describes. The weight columns are grouped by kind, in this order."""

    CANDIDATE = 0  # one positive value per candidate; the model receives its logarithm
    REPEAT = 1  # a candidate feature that is active only with the `repeats` setting
    USER = 2  # one value per user, which the model receives unchanged


class Feature(NamedTuple):
    """One input of the model."""

    name: str
    kind: FeatureKind
    prior: float  # the feature's initial weight in the linear unit


_FEATURE_TABLE = (
    # An item's share of each of `signals.SIGNAL_NAMES`, scaled to resolve weak values and strong values.
    Feature("rated_votes_weak", FeatureKind.CANDIDATE, 0.15),
    Feature("rated_votes_strong", FeatureKind.CANDIDATE, 0.15),
    Feature("decayed_votes_weak", FeatureKind.CANDIDATE, 0.15),
    Feature("decayed_votes_strong", FeatureKind.CANDIDATE, 0.15),
    Feature("nearest_votes_weak", FeatureKind.CANDIDATE, 0.15),
    Feature("nearest_votes_strong", FeatureKind.CANDIDATE, 0.15),
    Feature("all_pairs_weak", FeatureKind.CANDIDATE, 0.15),
    Feature("all_pairs_strong", FeatureKind.CANDIDATE, 0.15),
    Feature("recent_pairs_weak", FeatureKind.CANDIDATE, 0.15),
    Feature("recent_pairs_strong", FeatureKind.CANDIDATE, 0.15),
    Feature("next_pairs_weak", FeatureKind.CANDIDATE, 0.15),
    Feature("next_pairs_strong", FeatureKind.CANDIDATE, 0.15),
    # An item's sales rate over its last N sales, its number of sales, and the time since its launch.
    Feature("sales_rate_1", FeatureKind.CANDIDATE, 0.25),
    Feature("sales_rate_4", FeatureKind.CANDIDATE, 0.25),
    Feature("sales_rate_12", FeatureKind.CANDIDATE, 0.25),
    Feature("sales_rate_32", FeatureKind.CANDIDATE, 0.25),
    Feature("sales_rate_96", FeatureKind.CANDIDATE, 0.25),
    Feature("sales_rate_384", FeatureKind.CANDIDATE, 0.25),
    Feature("sale_count", FeatureKind.CANDIDATE, 0.0),
    Feature("item_age", FeatureKind.CANDIDATE, 0.0),
    # The user's own purchases of the item.
    Feature("is_repeat", FeatureKind.REPEAT, 0.0),
    Feature("repeat_count", FeatureKind.REPEAT, 1.0),
    Feature("repeat_decayed_count", FeatureKind.REPEAT, 1.0),
    Feature("repeat_last_age", FeatureKind.REPEAT, 0.0),
    Feature("repeat_due_ratio", FeatureKind.REPEAT, 0.0),  # last purchase's age / mean interval
    Feature("repeat_first_age", FeatureKind.REPEAT, 0.0),
    # The user's number of purchases; then statistics of the latest ones.
    Feature("user_purchase_count", FeatureKind.USER, 0.0),
    Feature("user_mean_sales_rate", FeatureKind.USER, 0.0),
    Feature("user_mean_item_age", FeatureKind.USER, 0.0),  # at the time of purchase
    Feature("user_mean_repeat_count", FeatureKind.USER, 0.0),
    Feature("user_mean_basket_size", FeatureKind.USER, 0.0),
    Feature("user_history_age", FeatureKind.USER, 0.0),
    Feature("user_idle_time", FeatureKind.USER, 0.0),
    Feature("user_recency", FeatureKind.USER, 0.0),  # time resolution / idle time; 1 just after a purchase
)

# The weight columns of store format 1, in order. Never edit this list: it also defines the random part of
# the prior.
FORMAT_1_FEATURE_NAMES = (
    "rated_votes_weak",
    "rated_votes_strong",
    "decayed_votes_weak",
    "decayed_votes_strong",
    "nearest_votes_weak",
    "nearest_votes_strong",
    "all_pairs_weak",
    "all_pairs_strong",
    "recent_pairs_weak",
    "recent_pairs_strong",
    "next_pairs_weak",
    "next_pairs_strong",
    "sales_rate_1",
    "sales_rate_4",
    "sales_rate_12",
    "sales_rate_32",
    "sales_rate_96",
    "sales_rate_384",
    "sale_count",
    "item_age",
    "is_repeat",
    "repeat_count",
    "repeat_decayed_count",
    "repeat_last_age",
    "repeat_due_ratio",
    "repeat_first_age",
    "user_purchase_count",
    "user_mean_sales_rate",
    "user_mean_item_age",
    "user_mean_repeat_count",
    "user_mean_basket_size",
    "user_history_age",
    "user_idle_time",
    "user_recency",
)

FEATURES = tuple(sorted(_FEATURE_TABLE, key=lambda feature: feature.kind))  # in weight column order
_CANDIDATE_FEATURE_NAMES = [feature.name for feature in FEATURES if feature.kind != FeatureKind.USER]
_USER_FEATURE_NAMES = [feature.name for feature in FEATURES if feature.kind == FeatureKind.USER]
CANDIDATE_FEATURE_COUNT = len(_CANDIDATE_FEATURE_NAMES)
USER_FEATURE_COUNT = len(_USER_FEATURE_NAMES)
FIRST_REPEAT_ROW = sum(feature.kind == FeatureKind.CANDIDATE for feature in FEATURES)

assert len({feature.name for feature in FEATURES}) == len(FEATURES), "feature names must be unique"


def get_candidate_feature_row(name: str) -> int:
    """Return the row of the CANDIDATE or REPEAT feature `name` in `CandidateFeatures.values`."""
    return _get_name_index(_CANDIDATE_FEATURE_NAMES, name)


def get_user_feature_index(name: str) -> int:
    """Return the index of the USER feature `name` in `CandidateFeatures.user_features`."""
    return _get_name_index(_USER_FEATURE_NAMES, name)


def _get_name_index(names: list[str], name: str) -> int:
    if name not in names:
        raise ValueError(f"feature {name!r} is not in the feature table, or has another kind")
    return names.index(name)
