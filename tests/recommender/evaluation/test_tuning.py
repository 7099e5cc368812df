"""The search for settings."""

from recommender import Settings
from recommender.evaluation import tuning
from recommender.evaluation.replay import ReplayEvaluator
from recommender.evaluation.split import SplitEvaluator
from tests.support.generated_shops import build_history, generate_clustered_purchases


def test_tuning_uses_only_training_history(monkeypatch):
    """The tuned table also scores higher than the default one."""
    history = build_history(generate_clustered_purchases(baskets=1500, users=300))
    latest_times = []

    def create_spy(evaluator_class):
        def create_evaluator(evaluated_history, *arguments):
            latest_times.append(evaluated_history.interactions["time"].max())
            return evaluator_class(evaluated_history, *arguments)

        return create_evaluator

    monkeypatch.setattr(tuning, "SplitEvaluator", create_spy(SplitEvaluator))
    monkeypatch.setattr(tuning, "ReplayEvaluator", create_spy(ReplayEvaluator))
    result = tuning.tune_settings(history, Settings(), seconds=5, progress=lambda _: None)
    assert len(latest_times) == 2
    assert max(latest_times) < history.test_start
    assert result.split_ndcg["paper, tuned"] > result.split_ndcg["paper, untuned"]
