"""Evaluates every ranker, and formats the results as tables for the terminal and HTML renderers."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from recommender.evaluation.history import History
from recommender.evaluation.metrics import Accuracy, Estimate
from recommender.evaluation.replay import ReplayEvaluator
from recommender.evaluation.split import SplitEvaluator
from recommender.settings import Settings

EvaluationResults = dict[str, Any]  # the document that `evaluate --json` prints

METRIC_LABELS = {
    "ndcg": "NDCG",
    "hits": "Hits",
    "precision": "Precision",
    "recall": "Recall",
    "coverage": "Coverage",
}
_RANKER_OVERRIDES = {
    "pure-cosine": {"ranker": "pure", "similarity": "cosine"},
    "pure-pearson": {"ranker": "pure", "similarity": "pearson"},
    "paper-cosine": {"ranker": "paper", "similarity": "cosine"},
    "paper-pearson": {"ranker": "paper", "similarity": "pearson"},
    "trending": {"ranker": "trending"},
    "blend": {"ranker": "blend"},
}
_MIN_RELIABLE_USER_COUNT = 30
# The row labels of the paper's Tables 5 to 7, and the decimal places of their values.
_PAPER_MEASURES = ("Items recommended and bought", "Per user", "Per item recommended")
_PAPER_DECIMAL_DIGITS = (0, 3, 4)


class ReportTable(NamedTuple):
    """A titled table of formatted cells."""

    title: str
    header: list[str]
    rows: list[list[str]]


def evaluate_rankers(
    history: History,
    base_settings: Settings,
    protocol: Literal["replay", "split"],
    sample_size: int,
    on_progress: Callable[[float], None],
) -> EvaluationResults:
    """Evaluate each ranker on `history` under `protocol`, overriding only the ranker in `base_settings`.

    `sample_size` limits the number of lists scored. `on_progress` receives the completed fraction, 0 to 1.
    """
    evaluator: ReplayEvaluator | SplitEvaluator
    if protocol == "replay":
        evaluator = ReplayEvaluator(history, base_settings, sample_size)
    else:
        evaluator = SplitEvaluator(history, base_settings, sample_size)

    def report_progress(ranker_index: int, fraction: float) -> None:
        on_progress((ranker_index + fraction) / len(_RANKER_OVERRIDES))

    metrics_by_ranker = {}
    for ranker_index, (ranker_name, overrides) in enumerate(_RANKER_OVERRIDES.items()):
        settings = base_settings.model_copy(update=overrides)
        if isinstance(evaluator, ReplayEvaluator):
            on_demand, as_delivered, message_count = evaluator.evaluate(
                settings, partial(report_progress, ranker_index)
            )
            metrics = _convert_accuracy_to_dict(on_demand)
            metrics["as_delivered"] = _convert_accuracy_to_dict(as_delivered)
            metrics["messages"] = message_count
        else:
            metrics = _convert_accuracy_to_dict(evaluator.evaluate(settings))
        metrics_by_ranker[ranker_name] = metrics
        report_progress(ranker_index, 1)
    return {
        "protocol": protocol,
        "top": base_settings.top,
        "repeats": base_settings.repeats,
        "purchases": len(history.purchases),
        "lists": len(evaluator.users),
        "users": len(set(evaluator.users.tolist())),
        "rankers": metrics_by_ranker,
    }


def _convert_accuracy_to_dict(accuracy: Accuracy) -> dict[str, Any]:
    return {
        name: value._asdict() if isinstance(value, Estimate) else value
        for name, value in accuracy._asdict().items()
    }


def format_summary(results: EvaluationResults) -> str:
    """Return a paragraph that states the protocol and the sample size of `results`."""
    summary = (
        f"The {results['protocol']} protocol on the last 20% of {results['purchases']:,} purchases: "
        f"{results['lists']:,} lists of {results['top']} for {results['users']:,} users, "
        f"with repeats {'on' if results['repeats'] else 'off'}. ± is the 95% confidence interval."
    )
    if results["users"] < _MIN_RELIABLE_USER_COUNT:
        summary += " With so few users, these figures say little."
    return summary


def build_tables(results: EvaluationResults) -> list[ReportTable]:
    """Return the accuracy table of `results`, then the paper's tables (split) or delivery table (replay)."""
    header = ["Ranker", *METRIC_LABELS.values()]
    rows = [
        [ranker_name, *(_format_estimate(metrics[metric], metric) for metric in METRIC_LABELS)]
        for ranker_name, metrics in results["rankers"].items()
    ]
    if results["protocol"] == "split":
        return [ReportTable("Accuracy", header, rows), *_build_paper_tables(results)]
    return [ReportTable("On demand", header, rows), _build_delivery_table(results)]


def _build_delivery_table(results: EvaluationResults) -> ReportTable:
    rows = []
    for ranker_name, metrics in results["rankers"].items():
        delivered_ndcg = metrics["as_delivered"]["ndcg"]
        rows.append(
            [
                ranker_name,
                _format_estimate(delivered_ndcg, "ndcg"),
                _format_percentage(delivered_ndcg["value"], metrics["ndcg"]["value"]),
                f"{metrics['messages']:,}",
            ]
        )
    return ReportTable("As delivered", ["Ranker", "NDCG", "Of on demand", "Messages (estimated)"], rows)


def _build_paper_tables(results: EvaluationResults) -> list[ReportTable]:
    """Return the paper's Tables 5 to 7, which compare pure and time-based collaborative filtering."""
    tables = []
    improvement_rows = [[measure] for measure in _PAPER_MEASURES]
    for similarity, title in (
        ("pearson", "Table 5: Pearson correlation"),
        ("cosine", "Table 6: cosine similarity"),
    ):
        pure_values = _compute_paper_measures(results, f"pure-{similarity}")
        time_based_values = _compute_paper_measures(results, f"paper-{similarity}")
        rows = []
        for row_index, measure in enumerate(_PAPER_MEASURES):
            pure_value = pure_values[row_index]
            time_based_value = time_based_values[row_index]
            number_format = f",.{_PAPER_DECIMAL_DIGITS[row_index]}f"
            rows.append([measure, format(pure_value, number_format), format(time_based_value, number_format)])
            improvement = _format_percentage(time_based_value - pure_value, pure_value, sign_option="+")
            improvement_rows[row_index].append(improvement)
        tables.append(ReportTable(title, ["", "Pure CF", "Time-based CF"], rows))
    improvement_rows.append(["In the paper", "+46%", "+34%"])
    tables.append(
        ReportTable("Table 7: improvement over pure CF", ["", "Pearson", "Cosine"], improvement_rows)
    )
    return tables


def _compute_paper_measures(results: EvaluationResults, ranker_name: str) -> list[float]:
    """Return the value of each of `_PAPER_MEASURES` for `ranker_name`."""
    metrics = results["rankers"][ranker_name]
    hit_count = metrics["hits"]["value"]
    return [hit_count, hit_count / results["users"], hit_count / max(metrics["items_listed"], 1)]


def _format_estimate(estimate: dict[str, float], metric: str) -> str:
    """Return "value ±margin", where the margin is the wider side of the confidence interval."""
    value = estimate["value"]
    margin = max(estimate["high"] - value, value - estimate["low"])
    if metric == "hits":
        return f"{value:,.0f} ±{margin:,.0f}"
    return f"{value:.3f} ±{margin:.3f}".replace("0.", ".")


def _format_percentage(numerator: float, denominator: float, sign_option: str = "") -> str:
    return f"{numerator / denominator:{sign_option}.0%}" if denominator else "n/a"
