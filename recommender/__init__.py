"""The recommendation engine of freshrec: the incremental index, the rankers and offline evaluation."""

from typing import TYPE_CHECKING, Any

from recommender.settings import Settings

if TYPE_CHECKING:
    from recommender.api.recommendation import Recommendation
    from recommender.api.recommender import Recommender

__all__ = ["Recommendation", "Recommender", "Settings"]


def __getattr__(name: str) -> Any:
    # Import lazily: loading numba takes 0.5 s, and a program that only reads settings does not need it.
    if name in __all__:
        from recommender.api import recommender as api

        return getattr(api, name)
    raise AttributeError(f"module 'recommender' has no attribute {name!r}")
