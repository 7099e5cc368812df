"""A dense-matrix reference implementation of docs/method.md, which shares no code with `recommender`.

Times are in Unix seconds. `order_rules` derives the purchases and returned items from interactions.
"""

import math
from collections import defaultdict

import numpy as np

DAY = 86_400
_TREND_DECAY_TIME = 7 * DAY
_ZERO_TOLERANCE = 1e-9


class Reference:
    """The ratings, neighbours and lists that `settings` give at time `as_of`.

    `purchases` are (user_id, item_id, time), `launches` maps item ids to launch times, and the item ids in
    `withdrawn` are never recommended. Nor is the item of a (user_id, item_id) in `returned`, to that user.
    """

    def __init__(self, settings, purchases, launches, as_of, withdrawn=(), returned=()):
        self._returned = set(returned)
        self.settings = settings
        self.decayed_sales = defaultdict(float)  # exponentially decayed sales, by item id
        latest_purchase_times = {}
        first_sale_times = {}
        purchases_by_item = defaultdict(list)
        for user_id, item_id, time in sorted(set(purchases), key=_get_time):
            latest_purchase_times[user_id, item_id] = time
            first_sale_times.setdefault(item_id, time)
            purchases_by_item[item_id].append((user_id, time))
        trend_time = _find_trend_time(purchases, as_of)
        for item_id, item_purchases in purchases_by_item.items():
            self.decayed_sales[item_id] = _compute_decayed_sales(item_purchases, trend_time)

        self._launch_times = first_sale_times | launches
        self.users = sorted({user_id for user_id, _ in latest_purchase_times})
        self.items = sorted(
            item_id
            for item_id, launch_time in self._launch_times.items()
            if launch_time <= as_of or item_id in first_sale_times
        )
        self._eligible_items = [
            item_id
            for item_id in self.items
            if self._launch_times[item_id] <= as_of and item_id not in withdrawn
        ]
        self._user_rows = {user_id: row for row, user_id in enumerate(self.users)}
        self._item_columns = {item_id: column for column, item_id in enumerate(self.items)}

        self._matrix = np.zeros((len(self.users), len(self.items)))
        for (user_id, item_id), time in latest_purchase_times.items():
            launch_group = _find_time_group(as_of - self._launch_times[item_id], settings.launch_boundaries)
            purchase_group = _find_time_group(as_of - time, settings.purchase_boundaries)
            rating = 1 if settings.ranker == "pure" else settings.table[launch_group][purchase_group]
            self._matrix[self._user_rows[user_id], self._item_columns[item_id]] = rating

        row_means = self._matrix.sum(axis=1, keepdims=True) / max(len(self.items), 1)
        self._centred_matrix = self._matrix - row_means
        vectors = self._centred_matrix if settings.similarity == "pearson" else self._matrix
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        unit_vectors = vectors / np.where(norms < _ZERO_TOLERANCE, np.inf, norms)
        self._similarities = unit_vectors @ unit_vectors.T

    def get_ratings(self, user_id):
        """Return the non-zero ratings of `user_id`, by item id."""
        if user_id not in self._user_rows:
            return {}
        ratings = self._matrix[self._user_rows[user_id]]
        return {self.items[column]: ratings[column] for column in np.flatnonzero(ratings)}

    def compute_norm(self, user_id):
        """Return the Euclidean norm of the ratings of `user_id`."""
        return math.hypot(*self.get_ratings(user_id).values())

    def find_neighbours(self, user_id):
        """Return the similarities of the nearest neighbours of `user_id`, by user id in rank order."""
        if user_id not in self._user_rows:
            return {}
        own_row = self._user_rows[user_id]
        similarities = self._similarities[own_row]
        positive_similarities = {
            self.users[row]: similarities[row]
            for row in np.flatnonzero(similarities > _ZERO_TOLERANCE)
            if row != own_row
        }
        return _select_top_k(positive_similarities, self.settings.neighbours)

    def score_items(self, user_id):
        """Return the scores of the best items bought by neighbours of `user_id`, by item id in rank order."""
        neighbours = self.find_neighbours(user_id)
        if not neighbours:
            return {}
        rows = [self._user_rows[neighbour_id] for neighbour_id in neighbours]
        weights = np.array(list(neighbours.values()))
        scores = weights @ self._centred_matrix[rows] / weights.sum()
        is_bought_by_neighbour = self._matrix[rows].any(axis=0)
        candidate_scores = {}
        for item_id in self.get_allowed_items(user_id):
            column = self._item_columns[item_id]
            if is_bought_by_neighbour[column]:
                candidate_scores[item_id] = scores[column]
        return _select_top_k(candidate_scores, self.settings.top)

    def build_list(self, user_id):
        """Return the list of `user_id`: the ranked items, padded with trending ones."""
        ranked = self.score_items(user_id)
        if len(ranked) == self.settings.top:
            return list(ranked)
        padding = [item_id for item_id in self.get_allowed_items(user_id) if item_id not in ranked]
        padding.sort(key=self._get_trending_sort_key)
        return [*ranked, *padding][: self.settings.top]

    def get_allowed_items(self, user_id):
        """Return the item ids that any ranker may list for `user_id`."""
        owned_items = {} if self.settings.repeats else self.get_ratings(user_id)
        return [
            item_id
            for item_id in self._eligible_items
            if item_id not in owned_items and (user_id, item_id) not in self._returned
        ]

    def _get_trending_sort_key(self, item_id):
        rounded_sales = float(f"{self.decayed_sales[item_id]:.10e}")  # Rounding error must not break a tie.
        return -rounded_sales, -self._launch_times[item_id], item_id


def _find_trend_time(purchases, as_of):
    """Return `as_of`, or a day after the last purchase of the second-latest buyer if that is earlier."""
    last_times = sorted({user_id: time for user_id, _, time in sorted(purchases, key=_get_time)}.values())
    return min(as_of, last_times[-2] + DAY) if len(last_times) > 1 else as_of


def _compute_decayed_sales(item_purchases, as_of):
    """Return the decayed count of one item's (user_id, time) purchases, capped at its distinct buyers."""
    buyer_count = len({user_id for user_id, _ in item_purchases})
    past_times = [time for _, time in item_purchases if time <= as_of]
    last_time = max(past_times, default=as_of)
    past_sales = min(
        sum(math.exp((time - last_time) / _TREND_DECAY_TIME) for time in past_times), buyer_count
    )
    past_sales *= math.exp((last_time - as_of) / _TREND_DECAY_TIME)
    return min(past_sales + len(item_purchases) - len(past_times), buyer_count)


def _get_time(interaction):
    return interaction[2]


def _find_time_group(age, boundaries):
    """Return the time group for `age` in seconds, given `boundaries` in days. Group 0 is the oldest."""
    return sum(age < days * DAY for days in boundaries)


def _select_top_k(scores_by_id, k):
    """Return the `k` highest entries of `scores_by_id`, whose keys must be sorted so that ties go by id."""
    ids = np.array(list(scores_by_id), object)
    scores = np.array(list(scores_by_id.values()))
    order = np.argsort(-scores.round(10), kind="stable")[:k]
    return dict(zip(ids[order], scores[order], strict=True))
