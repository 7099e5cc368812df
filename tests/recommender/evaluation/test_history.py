"""What an evaluation history takes from an index."""

from recommender import Settings
from recommender.evaluation.history import History
from recommender.events import Events, ItemChange
from recommender.index.index import Index


def test_history_omits_final_item_availability():
    """The latest `available` and `recommendable` values must not apply to earlier times."""
    index = Index(Settings(ranker="pure"))
    fields = {"available": False, "recommendable": False, "categories": ["c"]}
    index.apply_events(Events(item_changes=[ItemChange("x", 0, fields)]))
    assert History.from_index(index).initial_item_changes == [ItemChange("x", 0, {"categories": ["c"]})]
