"""The request and response bodies that only the HTTP API uses, and their limits.

Class names and docstrings are published in the OpenAPI document.
"""

from typing import Annotated

from msgspec import Meta, Struct

from streams.messages.schemas import DateTimeString, Id, LiveItem

MAX_BODY_BYTES = 1_000_000
MAX_TOP = 100
MAX_ARRAY_LENGTH = 1000

Top = Annotated[int, Meta(ge=1, le=MAX_TOP)]
ItemIds = Annotated[list[Id], Meta(max_length=MAX_ARRAY_LENGTH)]
CategoryNames = Annotated[list[str], Meta(max_length=MAX_ARRAY_LENGTH)]


class Cart(Struct, forbid_unknown_fields=True):
    """The items count as just bought, by the user or by a stranger, and are never listed."""

    item_ids: ItemIds
    user_id: Id | None = None
    top: Top | None = None
    category: CategoryNames | str | None = None
    exclude: ItemIds | str | None = None


class SimilarItems(Struct):
    """What the item's buyers also bought, best first."""

    item_id: str
    as_of: DateTimeString
    items: list[LiveItem]


class Accepted(Struct, omit_defaults=True):
    """The `accepted` events are durable. If they are also `applied`, any later read reflects them.

    `filtered` counts the records that were not stored, such as views, and `filter_reasons` says why.
    """

    accepted: int
    applied: bool
    filtered: int = 0
    filter_reasons: dict[str, int] = {}


class Problem(Struct):
    """`field` is the parameter, header or part of the body that is at fault, if one is."""

    error: str
    field: str | None
