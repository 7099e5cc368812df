"""The validated settings of the rankers and the rating table."""

from itertools import chain, pairwise
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

RATING_DECIMALS = 3
_ROUNDING_TOLERANCE = 1e-9  # relative

Days = Annotated[float, Field(gt=0, le=36_500)]
Boundaries = Annotated[tuple[Days, ...], Field(max_length=15)]
Rating = Annotated[float, Field(gt=0, le=100)]


class Settings(BaseModel):
    """How lists are made."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    ranker: Literal["blend", "paper", "pure", "trending"] = "blend"
    """blend learns from the shop's baskets; paper and pure are Lee and Park's method and its control."""
    similarity: Literal["cosine", "pearson"] = "cosine"
    """How paper and pure compare two users' rows."""
    neighbours: int = Field(10, ge=1, le=1000)
    """How many of the most similar users vote under paper and pure."""
    voters: int = Field(300, ge=1, le=1000)
    """How many of the most similar users vote under blend."""
    top: int = Field(10, ge=1, le=500)
    """Items in a list."""
    repeats: bool = False
    """Also recommend items that the user has already bought."""
    new_for: Days = 30
    """Days after its launch for which blend gives an unsold item some exposure."""
    purchase_boundaries: Boundaries = (30, 60)
    """Ages in days, rising, at which a purchase moves to an older group."""
    launch_boundaries: Boundaries = (30, 60)
    """Ages in days, rising, at which a launch moves to an older group."""
    table: tuple[tuple[Rating, ...], ...] = ((0.7, 1.7, 2.7), (1.0, 2.0, 3.0), (1.3, 2.3, 3.3))
    """Ratings: a row for each launch group and a column for each purchase group, oldest first."""

    @field_validator("purchase_boundaries", "launch_boundaries")
    @classmethod
    def _check_ascending(cls, days: tuple[float, ...]) -> tuple[float, ...]:
        if any(earlier >= later for earlier, later in pairwise(days)):
            raise ValueError("boundaries must rise, as in [30, 60]")
        return days

    @model_validator(mode="after")
    def _check_table(self) -> Self:
        row_count = len(self.launch_boundaries) + 1
        column_count = len(self.purchase_boundaries) + 1
        if len(self.table) != row_count or any(len(row) != column_count for row in self.table):
            raise ValueError(
                f"these boundaries need a table of {row_count} rows with {column_count} ratings each"
            )
        for rating in chain.from_iterable(self.table):
            if abs(round(rating, RATING_DECIMALS) / rating - 1) > _ROUNDING_TOLERANCE:
                raise ValueError(f"the table's ratings may have at most {RATING_DECIMALS} decimals")
        return self
