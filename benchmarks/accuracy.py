"""NDCG@10 of freshrec's rankers and their peers under the replay protocol, on the same test baskets."""

import argparse
import warnings
from pathlib import Path

import numpy as np
from scipy import sparse

from benchmarks.logs import read_log
from benchmarks.peers import NO_DECAY, PEER_GRIDS, PeerConfiguration
from recommender import Settings
from recommender.evaluation.history import History
from recommender.evaluation.metrics import compute_ndcg
from recommender.evaluation.replay import ReplayEvaluator
from recommender.evaluation.replayer import group_indexes_by_key
from recommender.events import DAY

_TOP = 10
_TRENDING_DECAY_DAYS = [0.25, 0.5, 1, 2, 4, 7, 14, 30]
_MAX_BASKETS_PER_BATCH = 500  # bounds the size of the dense score matrix
_MIN_PURCHASE_WEIGHT = 1e-4
_TIE_BREAK_WEIGHT = 1e-9  # of an item's popularity in a peer's score
_SEARCH_FIT_COUNT = 3  # The parameter search refits rarely, to save time.


class PeerEvaluator:
    """Up to `basket_count` test baskets of `history`, and the baselines' lists for them.

    Lists are item indexes, with one row per basket. They exclude owned items unless `repeats`.
    """

    def __init__(self, history: History, repeats: bool, basket_count: int) -> None:
        self.replay = ReplayEvaluator(history, Settings(repeats=repeats), basket_count)
        self._repeats = repeats
        self._purchases = history.purchases
        self._user_count = len(history.user_ids)
        self._item_count = len(history.item_ids)
        rows_by_user = dict(group_indexes_by_key(self._purchases["user"]))
        self._basket_histories = []  # for each test basket, its user's earlier purchases
        for user, time in zip(self.replay.users, self.replay.times, strict=True):
            user_purchases = self._purchases[rows_by_user[user]]
            self._basket_histories.append(user_purchases[user_purchases["time"] < time])

    def compute_mean_ndcg(self, lists: np.ndarray) -> float:
        """Return the mean NDCG of `lists` over the test baskets."""
        return float(compute_ndcg(lists, self.replay.relevant_items).mean())

    def compute_peer_lists(self, configuration: PeerConfiguration, refit_period: int) -> np.ndarray:
        """Return the lists of `configuration`, whose model is refitted every `refit_period` milliseconds.

        The model knows the purchases before its last refit, but each user's row is current.
        """
        model = configuration.create_model(**configuration.options)
        half_life = configuration.half_life
        basket_times = self.replay.times
        fitted_count = 0
        lists = np.empty((len(basket_times), _TOP), np.int64)
        first_fit_time = basket_times.min() // DAY * DAY
        for period_index, baskets in group_indexes_by_key((basket_times - first_fit_time) // refit_period):
            fit_time = int(first_fit_time + period_index * refit_period)
            purchases = self._purchases[self._purchases["time"] < fit_time]
            matrix = self._build_matrix(purchases["user"], purchases, fit_time, self._user_count, half_life)
            model.fit(matrix, np.unique(purchases["item"][fitted_count:]))
            fitted_count = len(purchases)
            popularity = np.asarray(matrix.sum(axis=0)).ravel().astype(np.float64)
            for batch in np.array_split(baskets, len(baskets) // _MAX_BASKETS_PER_BATCH + 1):
                scores = model.compute_scores(self._build_history_rows(batch, half_life))
                for basket, item_scores in zip(batch, scores + _TIE_BREAK_WEIGHT * popularity, strict=True):
                    lists[basket] = self._select_top_items(item_scores, basket)
        return lists

    def compute_trending_lists(self, decay_days: float) -> np.ndarray:
        """Return the items with the most sales at each basket's time, decayed by 1/e per `decay_days`."""
        decay_time = decay_days * DAY
        decayed_sales = np.zeros(self._item_count)
        lists = np.empty((len(self._basket_histories), _TOP), np.int64)
        counted_purchase_count = 0
        previous_time = 0
        purchase_times = np.ascontiguousarray(self._purchases["time"])
        for time, baskets in group_indexes_by_key(self.replay.times):
            purchases = self._purchases[counted_purchase_count : np.searchsorted(purchase_times, time)]
            decayed_sales *= np.exp((previous_time - time) / decay_time)
            np.add.at(decayed_sales, purchases["item"], np.exp((purchases["time"] - time) / decay_time))
            counted_purchase_count += len(purchases)
            previous_time = time
            for basket in baskets:
                lists[basket] = self._select_top_items(decayed_sales.copy(), basket)
        return lists

    def _build_history_rows(self, baskets: np.ndarray, half_life: float) -> sparse.csr_matrix:
        """Return a row of its user's earlier purchases for each of `baskets`."""
        histories = [self._basket_histories[basket] for basket in baskets]
        rows = np.repeat(np.arange(len(baskets)), list(map(len, histories)))
        # Ages are relative to the user's last purchase, so that the row of an inactive user does not vanish.
        last_purchase_times = np.array([purchases["time"].max() for purchases in histories])[rows]
        return self._build_matrix(
            rows, np.concatenate(histories), last_purchase_times, len(baskets), half_life
        )

    def _build_matrix(
        self, rows: np.ndarray, purchases: np.ndarray, now: int | np.ndarray, row_count: int, half_life: float
    ) -> sparse.csr_matrix:
        """Sum `purchases` into `rows`, with weights that halve every `half_life` days before `now`."""
        weights = np.maximum(0.5 ** ((now - purchases["time"]) / (half_life * DAY)), _MIN_PURCHASE_WEIGHT)
        shape = (row_count, self._item_count)
        matrix = sparse.csr_matrix((weights, (rows, purchases["item"])), shape, np.float32)
        if not self._repeats:
            matrix.data = np.minimum(matrix.data, 1)
        return matrix

    def _select_top_items(self, scores: np.ndarray, basket: int) -> np.ndarray:
        """Return the list for `basket`, best first. The `scores` of excluded items are overwritten."""
        if not self._repeats:
            scores[self._basket_histories[basket]["item"]] = -np.inf
        top_items = np.argpartition(-scores, _TOP)[:_TOP]
        return top_items[np.argsort(-scores[top_items])]


def main() -> None:
    """Print a Markdown table of the NDCG of each ranker, and of each baseline with its best parameters."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy")
    parser.add_argument("log", type=Path, help="a gzipped CSV file of user_id, item_id, Unix seconds")
    parser.add_argument("--repeats", action="store_true")
    parser.add_argument("--baskets", type=int, default=10_000)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # The peers warn about threads and convergence at every fit.
    log = read_log(arguments.log)
    evaluator = PeerEvaluator(log.to_history(), arguments.repeats, arguments.baskets)
    replay = evaluator.replay

    def print_row(name: str, lists: np.ndarray, parameters: object = "") -> None:
        value, low, high = replay.score_lists(lists).ndcg
        print(f"| {name} | {value:.4f} ({low:.4f} to {high:.4f}) | {parameters} |", flush=True)

    def score_trending(decay_days: float) -> float:
        return evaluator.compute_mean_ndcg(evaluator.compute_trending_lists(decay_days))

    def score_peer(configuration: PeerConfiguration) -> float:
        refit_period = int(np.ptp(replay.times)) // _SEARCH_FIT_COUNT + DAY
        return evaluator.compute_mean_ndcg(evaluator.compute_peer_lists(configuration, refit_period))

    print(f"| {log.name}, {len(replay.users):,} baskets | NDCG@10 | Best setting |\n| --- | --- | --- |")
    for ranker in ("blend", "paper", "pure"):
        settings = Settings.model_validate({"ranker": ranker, "repeats": arguments.repeats})
        print_row(ranker, replay.compute_lists(settings))

    # Parameters are selected on the test baskets, which favours the baselines.
    best_decay_days = max(_TRENDING_DECAY_DAYS, key=score_trending)
    print_row("live trending", evaluator.compute_trending_lists(best_decay_days), f"{best_decay_days} days")
    for name, grid in PEER_GRIDS.items():
        configurations = sorted(grid, key=score_peer, reverse=True)
        best = configurations[0]
        print_row(name, evaluator.compute_peer_lists(best, DAY), best.options | {"half-life": best.half_life})
        # implicit has no time decay of its own, so its best result without decay is reported too.
        if name.startswith("implicit") and best.half_life != NO_DECAY:
            undecayed = next(candidate for candidate in configurations if candidate.half_life == NO_DECAY)
            print_row(f"{name}, no decay", evaluator.compute_peer_lists(undecayed, DAY), undecayed.options)


if __name__ == "__main__":
    main()
