"""Lists per second on one core: freshrec's Python API against other libraries.

The targets apply to the bulk call, `Recommender.recommend_arrays`. `recommend`, which also builds Python
objects for each list, is reported without a target. Peers get prebuilt matrices and return item indexes, so
their times exclude matrix construction, id conversion and the padding of short lists.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import similaripy
from implicit.cpu.als import AlternatingLeastSquares
from implicit.nearest_neighbours import CosineRecommender
from scipy import sparse
from sparse_dot_topn import sp_matmul_topn
from threadpoolctl import threadpool_limits

from benchmarks.logs import PurchaseLog
from benchmarks.results import Result
from benchmarks.timing import measure_interleaved, measure_seconds
from recommender import Recommender, Settings

_PAPER_SETTINGS = Settings(ranker="paper", similarity="cosine")
_OWNED_ITEM_PENALTY = -1e6  # exceeds any sum of votes, so that the top-k product excludes owned items
_MAX_QUERY_USERS = 25_000
_SCORE_TOLERANCE = 1e-3  # The peers compute in float32.

# Multiplies two sparse matrices, and keeps the k largest values of each row.
type _TopKProduct = Callable[[Any, Any, int], Any]


class _ListRates(NamedTuple):
    """Lists per second of freshrec's two calls and of the fastest peer."""

    recommend_arrays: float
    recommend: float
    peer: float
    peer_name: str


class _Workload:
    """An engine with `settings` and the purchases of `log`, its rating matrix, and the users to rank."""

    def __init__(self, log: PurchaseLog, settings: Settings) -> None:
        self.engine = Recommender(settings)
        all_user_ids = sorted(set(log.user_ids))
        self.engine.add_purchases(log.user_ids, log.item_ids, log.times)
        self.user_rows = np.sort(np.random.default_rng(0).permutation(len(all_user_ids))[:_MAX_QUERY_USERS])
        self.user_ids = [all_user_ids[row] for row in self.user_rows]
        self.engine.recommend_arrays(self.user_ids)  # starts the clock, and warms up
        self.ratings = self._build_rating_matrix(all_user_ids)

    def measure_rates(self, run_count: int, peers: Mapping[str, Callable[[], object]]) -> _ListRates:
        """Time freshrec and `peers`, each of which ranks all of `user_rows`, in `run_count` runs."""
        calls: dict[str, Callable[[], object]] = {
            "recommend_arrays": partial(self.engine.recommend_arrays, self.user_ids),
            **peers,
            "recommend": partial(self.engine.recommend, self.user_ids),
        }
        measurements = {name: partial(measure_seconds, call) for name, call in calls.items()}
        durations = measure_interleaved(run_count, measurements)
        rates = {name: len(self.user_ids) / duration for name, duration in durations.items()}
        fastest_peer = max(peers, key=rates.__getitem__)
        return _ListRates(rates["recommend_arrays"], rates["recommend"], rates[fastest_peer], fastest_peer)

    def compute_agreement(self, peer_scores: Any) -> float:
        """Return the fraction of the rows of the CSR matrix `peer_scores` that match freshrec's scores.

        The other rows differ because users tie for the last neighbour rank.
        """
        arrays = self.engine.recommend_arrays(self.user_ids)
        peer_rows = np.split(peer_scores.data, peer_scores.indptr[1:-1])
        match_count = 0
        for scores, reasons, peer_row in zip(arrays.scores, arrays.reasons, peer_rows, strict=True):
            voted_scores = scores[reasons == "neighbours"]
            if len(voted_scores) == len(peer_row):
                match_count += np.allclose(voted_scores, np.sort(peer_row)[::-1], atol=_SCORE_TOLERANCE)
        return match_count / len(self.user_ids)

    def _build_rating_matrix(self, user_ids: list[str]) -> sparse.csr_matrix:
        rows = [self.engine.ratings(user_id) for user_id in user_ids]
        _, columns = np.unique([item_id for row in rows for item_id in row], return_inverse=True)
        values = [rating for row in rows for rating in row.values()]
        row_offsets = np.cumsum([0, *map(len, rows)])
        return sparse.csr_matrix((values, columns, row_offsets), dtype=np.float32)


class _SparseUserKnn:
    """The paper's method for `user_rows` as two sparse products: one for neighbours, and one for votes."""

    def __init__(self, ratings: Any, user_rows: np.ndarray) -> None:
        norms = np.sqrt(ratings.multiply(ratings).sum(axis=1).A1)
        unit_rows = (sparse.diags(1 / norms) @ ratings).tocsr()
        self._user_rows = user_rows
        self._query_vectors = unit_rows[user_rows]
        self._unit_columns = unit_rows.T.tocsr()
        # The identity matrix selects each user's own row of penalties, below the rows of ratings.
        penalties = ratings[user_rows].sign() * np.float32(_OWNED_ITEM_PENALTY)
        self._votes = sparse.vstack([ratings, penalties], format="csr")
        self._row_means = ratings.mean(axis=1).A1
        self._identity = sparse.identity(len(user_rows), np.float32, format="csr")

    def compute_scores(self, multiply_top_k: _TopKProduct) -> Any:
        """Return a CSR matrix of the scores of each user's best items, computed with `multiply_top_k`."""
        similarities = multiply_top_k(self._query_vectors, self._unit_columns, _PAPER_SETTINGS.neighbours + 1)
        is_self = similarities.indices == np.repeat(self._user_rows, np.diff(similarities.indptr))
        similarities.data[is_self] = 0
        similarities.eliminate_zeros()
        weights = sparse.hstack([similarities, self._identity], format="csr")
        scores = multiply_top_k(weights, self._votes, _PAPER_SETTINGS.top)
        lengths = np.diff(scores.indptr)
        weight_sums = np.asarray(similarities.sum(axis=1)).ravel()
        weighted_means = np.repeat(similarities @ self._row_means, lengths)
        scores.data = (scores.data - weighted_means) / np.repeat(weight_sums, lengths)
        return scores


def measure_paper_lists(log: PurchaseLog, run_count: int) -> Iterator[Result]:
    """Yield paper's lists per second on `log`, against the same method built on sparse top-k products."""
    workload = _Workload(log, _PAPER_SETTINGS)
    products: dict[str, _TopKProduct] = {
        "sparse_dot_topn": lambda left, right, k: sp_matmul_topn(
            left, right, top_n=k, threshold=0, sort=True
        ),
        "similaripy": partial(similaripy.dot_product, verbose=False, format_output="csr", num_threads=1),
    }
    knn = _SparseUserKnn(workload.ratings, workload.user_rows)
    peers = {name: partial(knn.compute_scores, product) for name, product in products.items()}
    agreements = {
        name: workload.compute_agreement(compute_scores()) for name, compute_scores in peers.items()
    }
    rates = workload.measure_rates(run_count, peers)
    rates = rates._replace(peer_name=f"{rates.peer_name}, {agreements[rates.peer_name]:.0%} alike")
    yield from _build_results("Exact `paper` lists/s", log.name, rates, min_ratio=4)


def measure_blend_lists(log: PurchaseLog, run_count: int) -> Iterator[Result]:
    """Yield blend's lists per second on `log`, against implicit's fitted models."""
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        workload = _Workload(log, Settings())
        knn = CosineRecommender()
        als = AlternatingLeastSquares(iterations=1)  # Convergence does not affect the speed of `recommend`.
        knn.fit(workload.ratings.astype(np.float64), show_progress=False)
        als.fit(workload.ratings, show_progress=False)
    als.num_threads = 1
    user_ratings = workload.ratings[workload.user_rows]
    peers = {
        "implicit kNN": partial(knn.recommend, workload.user_rows, user_ratings.astype(np.float64)),
        "implicit ALS": partial(als.recommend, workload.user_rows, user_ratings),
    }
    with threadpool_limits(1):
        rates = workload.measure_rates(run_count, peers)
    yield from _build_results("`blend` lists/s", log.name, rates, min_ratio=2)


def _build_results(label: str, input_name: str, rates: _ListRates, min_ratio: float) -> list[Result]:
    return [
        Result(label, input_name, rates.recommend_arrays, rates.peer, rates.peer_name, min_ratio=min_ratio),
        Result(f"{label}, through `recommend`", input_name, rates.recommend, rates.peer, rates.peer_name),
    ]
