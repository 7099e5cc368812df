"""Other libraries' recommenders behind one interface, with parameter grids for the accuracy benchmark."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple, Protocol

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender
from rtrec.models.internal.slim_elastic import SLIMElastic
from scipy import linalg, sparse

NO_DECAY = np.inf  # as a half-life
_MAX_EASE_ITEMS = 3000  # EASE inverts a dense matrix, so it gets only the items with the largest column sums.
_ALS_REFIT_ITERATIONS = 4


class PeerModel(Protocol):
    """A recommender that is fitted repeatedly to a users-by-items matrix."""

    def fit(self, matrix: sparse.csr_matrix, changed_items: np.ndarray) -> None:
        """Fit to `matrix`. `changed_items` are the indexes of the items bought since the previous call."""

    def compute_scores(self, rows: sparse.csr_matrix) -> np.ndarray:
        """Return dense item scores with the shape of `rows`, which are users' purchase histories."""


class Als:
    """implicit's alternating least squares."""

    def __init__(self, factors: int, alpha: float) -> None:
        self._model = AlternatingLeastSquares(factors, regularization=10, alpha=alpha, random_state=0)

    def fit(self, matrix: sparse.csr_matrix, changed_items: np.ndarray) -> None:
        self._model.fit(matrix, show_progress=False)
        self._model.iterations = _ALS_REFIT_ITERATIONS  # Later fits start from the previous factors.

    def compute_scores(self, rows: sparse.csr_matrix) -> np.ndarray:
        user_factors = self._model.recalculate_user(np.arange(rows.shape[0]), rows)
        return np.asarray(user_factors @ self._model.item_factors.T)


class ItemKnn:
    """implicit's item-item nearest-neighbour model `model_class`."""

    def __init__(self, model_class: Any, **options: float) -> None:
        self._model = model_class(**options)

    def fit(self, matrix: sparse.csr_matrix, changed_items: np.ndarray) -> None:
        self._model.fit(matrix.astype(np.float64), show_progress=False)

    def compute_scores(self, rows: sparse.csr_matrix) -> np.ndarray:
        return np.nan_to_num((rows @ self._model.similarity).toarray())  # type: ignore[no-any-return]


class Ease:
    """EASE, the closed-form linear autoencoder, with the L2 regularization weight `penalty`."""

    def __init__(self, penalty: float) -> None:
        self._penalty = penalty

    def fit(self, matrix: sparse.csr_matrix, changed_items: np.ndarray) -> None:
        column_sums = np.asarray(matrix.sum(axis=0)).ravel()
        self._items = np.argsort(-column_sums)[:_MAX_EASE_ITEMS]
        gram = (matrix[:, self._items].T @ matrix[:, self._items]).toarray()
        gram[np.diag_indices_from(gram)] += self._penalty
        inverse = linalg.inv(gram, overwrite_a=True, check_finite=False)
        self._weights = inverse / -np.diag(inverse)
        np.fill_diagonal(self._weights, 0)

    def compute_scores(self, rows: sparse.csr_matrix) -> np.ndarray:
        scores = np.zeros(rows.shape, np.float32)
        scores[:, self._items] = rows[:, self._items] @ self._weights
        return scores


class Rtrec:
    """rtrec's SLIM model. As in rtrec itself, a refit covers only the changed items."""

    def __init__(self, alpha: float) -> None:
        self._model = SLIMElastic({"alpha": alpha, "nn_feature_selection": 50})

    def fit(self, matrix: sparse.csr_matrix, changed_items: np.ndarray) -> None:
        self._model.partial_fit_items(matrix.tocsc(), changed_items.tolist(), progress_bar=False)

    def compute_scores(self, rows: sparse.csr_matrix) -> np.ndarray:
        return np.asarray((rows @ self._model.item_similarity).toarray())


class PeerConfiguration(NamedTuple):
    """One point of a peer's parameter grid."""

    create_model: Callable[..., PeerModel]
    options: dict[str, Any]  # keyword arguments of `create_model`
    half_life: float  # of a purchase's weight in the matrix, in days


def _build_grid(
    create_model: Callable[..., PeerModel], half_lives: list[float], **option_values: list[Any]
) -> list[PeerConfiguration]:
    """Return a configuration for each combination of `option_values` and `half_lives`."""
    configurations = []
    for values in product(*option_values.values()):
        options = dict(zip(option_values, values, strict=True))
        configurations += [PeerConfiguration(create_model, options, half_life) for half_life in half_lives]
    return configurations


PEER_GRIDS = {
    "implicit ALS": _build_grid(Als, [NO_DECAY, 30], factors=[16, 64], alpha=[2, 10]),
    "implicit BM25": _build_grid(
        partial(ItemKnn, BM25Recommender), [NO_DECAY, 30], K=[20, 200], B=[0.25, 0.75]
    ),
    "implicit cosine": _build_grid(partial(ItemKnn, CosineRecommender), [NO_DECAY, 30, 7], K=[20, 200]),
    "EASE, decayed": _build_grid(Ease, [90, 30, 7], penalty=[30, 300]),
    "rtrec": _build_grid(Rtrec, [NO_DECAY, 30], alpha=[0.001, 0.02]),
}
