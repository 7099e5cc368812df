"""Hyperparameter search over rating functions and rankers. It reads only the training period of a history."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import optuna

from recommender.evaluation.history import History
from recommender.evaluation.metrics import compute_ndcg
from recommender.evaluation.replay import ProgressCallback, ReplayEvaluator
from recommender.evaluation.split import SplitEvaluator
from recommender.events import DAY
from recommender.native.arrays import Array
from recommender.settings import Settings

_MAX_TEST_USERS = 4000
_MAX_TEST_BASKETS = 2000
_SEARCH_BUDGET_FRACTION = 0.5  # for the rating function; the rest of the time compares rankers
_MIN_NDCG_RATIO = 1.02  # A smaller gain over the current best ranker is noise.
_DEFAULT_CANDIDATE = "blend, tuned table"
_MAX_SUGGESTED_RATING = 10
_RATING_DECIMALS = 3
_MIN_RATING = 0.001


class TuningResult(NamedTuple):
    """The best settings, and the scores behind the choice."""

    settings: Settings
    trial_count: int
    split_ndcg: dict[str, float]  # by variant of the paper's method
    replay_ndcg: dict[str, float]  # by ranker, for those evaluated within the time budget


def tune_settings(
    history: History, base_settings: Settings, seconds: float, progress: ProgressCallback
) -> TuningResult:
    """Search for about `seconds` for the variant of `base_settings` with the highest NDCG on `history`."""
    start_time = time.monotonic()
    training_history = history.get_training_history()

    def report_progress() -> float:
        """Report and return the elapsed fraction of the time budget."""
        elapsed_fraction = (time.monotonic() - start_time) / seconds
        progress(min(elapsed_fraction, 1))
        return elapsed_fraction

    evaluator = SplitEvaluator(training_history, base_settings, _MAX_TEST_USERS)

    def score_overrides(overrides: dict[str, Any]) -> float:
        settings = _override_settings(base_settings, **({"ranker": "paper"} | overrides))
        return _compute_mean_ndcg(evaluator, settings)

    split_ndcg = {"pure": score_overrides({"ranker": "pure"}), "paper, untuned": score_overrides({})}
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    history_days = np.ptp(training_history.interactions["time"]) / DAY
    best_overrides = {}
    best_ndcg = split_ndcg["paper, untuned"]
    while report_progress() < _SEARCH_BUDGET_FRACTION:
        trial = study.ask()
        overrides = _suggest_overrides(trial, history_days)
        ndcg = score_overrides(overrides)
        study.tell(trial, ndcg)
        if ndcg > best_ndcg:
            best_overrides = overrides
            best_ndcg = ndcg
    split_ndcg["paper, tuned"] = best_ndcg
    tuned_settings = _override_settings(base_settings, **best_overrides)

    # Ablations for the paper's open question: what purchase time and launch time each contribute, with the
    # neighbour count and the similarity fixed.
    table = np.array(tuned_settings.table)
    purchase_time_table = _round_table(table.mean(axis=0, keepdims=True))
    launch_time_table = _round_table(table.mean(axis=1, keepdims=True))
    ablations: dict[str, dict[str, Any]] = {
        "tuned, purchase time only": {"launch_boundaries": (), "table": purchase_time_table},
        "tuned, launch time only": {"purchase_boundaries": (), "table": launch_time_table},
        "tuned, neither": {"ranker": "pure"},
    }
    for name, ablation in ablations.items():
        split_ndcg[name] = score_overrides(best_overrides | ablation)

    settings, replay_ndcg = _choose_ranker(training_history, base_settings, tuned_settings, report_progress)
    return TuningResult(settings, len(study.trials), split_ndcg, replay_ndcg)


def _choose_ranker(
    history: History, base_settings: Settings, tuned_settings: Settings, report_progress: Callable[[], float]
) -> tuple[Settings, dict[str, float]]:
    """Replay candidate settings while the time budget lasts. Return the best, and each candidate's NDCG.

    The rating table and `voters` are the only parameters of `blend` that it does not learn.
    """
    candidates = {
        _DEFAULT_CANDIDATE: _override_settings(tuned_settings, ranker="blend"),
        "paper, tuned": _override_settings(tuned_settings, ranker="paper"),
        "blend, untuned": _override_settings(base_settings, ranker="blend"),
        "blend, 100 voters": _override_settings(tuned_settings, ranker="blend", voters=100),
        "blend, 600 voters": _override_settings(tuned_settings, ranker="blend", voters=600),
    }
    replay_ndcg: dict[str, float] = {}
    if report_progress() < 1:
        evaluator = ReplayEvaluator(history, base_settings, _MAX_TEST_BASKETS)
        longest_run_fraction = 0.0
        for name, settings in candidates.items():
            elapsed_fraction = report_progress()
            if elapsed_fraction + longest_run_fraction > 1:
                break
            replay_ndcg[name] = _compute_mean_ndcg(evaluator, settings)
            longest_run_fraction = max(longest_run_fraction, report_progress() - elapsed_fraction)

    best_name = _DEFAULT_CANDIDATE
    for name, ndcg in replay_ndcg.items():
        if ndcg > replay_ndcg[best_name] * _MIN_NDCG_RATIO:
            best_name = name
    return candidates[best_name], replay_ndcg


def _compute_mean_ndcg(evaluator: SplitEvaluator | ReplayEvaluator, settings: Settings) -> float:
    return float(compute_ndcg(evaluator.compute_lists(settings), evaluator.relevant_items).mean())


def _suggest_overrides(trial: optuna.Trial, history_days: float) -> dict[str, Any]:
    """Sample settings whose group boundaries, and ratings along each table axis, are geometric series."""
    overrides: dict[str, Any] = {
        "similarity": trial.suggest_categorical("similarity", ["cosine", "pearson"]),
        "neighbours": trial.suggest_int("neighbours", 5, 300, log=True),
    }
    axis_ratings = []
    for axis, min_factor in (("launch", 0.5), ("purchase", 0.9)):
        group_count = trial.suggest_int(f"{axis} groups", 1, 5)
        first_boundary = history_days * trial.suggest_float(f"first {axis} boundary", 0.002, 0.4, log=True)
        boundary_ratio = trial.suggest_float(f"{axis} boundary ratio", 1.5, 4)
        boundaries = [first_boundary * boundary_ratio**exponent for exponent in range(group_count - 1)]
        overrides[f"{axis}_boundaries"] = [float(f"{boundary:.3g}") for boundary in boundaries]
        rating_factor = trial.suggest_float(f"{axis} factor", min_factor, 3, log=True)
        axis_ratings.append(rating_factor ** np.arange(group_count))
    table = np.outer(*axis_ratings)
    overrides["table"] = _round_table(_MAX_SUGGESTED_RATING * table / table.max())
    return overrides


def _round_table(table: Array) -> list[list[float]]:
    """Round `table` to the precision and the minimum that `Settings.table` accepts."""
    return list(table.round(_RATING_DECIMALS).clip(_MIN_RATING).tolist())


def _override_settings(settings: Settings, **overrides: Any) -> Settings:
    """Return `settings` with `overrides` applied. Unlike `model_copy`, this validates the result."""
    fields = {name: getattr(settings, name) for name in Settings.model_fields}
    return Settings(**(fields | overrides))
