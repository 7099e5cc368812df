"""Construction of the ranker that the settings select."""

from recommender.blend.ranker import BlendRanker
from recommender.index.index import Index
from recommender.paper.ranker import PaperRanker
from recommender.ranking.protocol import Ranker


def create_ranker(index: Index) -> Ranker:
    """Return a ranker of the type `index.settings.ranker`.

    Create only one for each `index`, because `blend` consumes the index's pending changes.
    """
    if index.settings.ranker == "blend":
        return BlendRanker(index)
    return PaperRanker(index)
