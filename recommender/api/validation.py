"""Validation and conversion of the Python API's arguments."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from recommender.events import SECOND
from recommender.native.arrays import Array

Column = Sequence[Any] | Array

_MAX_UNIX_SECONDS = 1e11  # A larger timestamp is probably in milliseconds.


def convert_ids(name: str, values: Column) -> list[str]:
    """Return `values` as a new list of non-empty strings. Errors refer to the argument as `name`."""
    if isinstance(values, str | bytes | set | frozenset) or not isinstance(values, Sized):
        raise TypeError(f"{name} must be a sequence of ids, such as a list, not {type(values).__name__}")
    ids: list[Any] = values.tolist() if hasattr(values, "tolist") else list(values)
    id_types = set(map(type, ids))
    for id_type in id_types:
        if id_type is bool or not issubclass(id_type, str | int | np.integer):
            raise TypeError(f"{name} must be strings or integers, not {id_type.__name__}")
    if not all(ids) and "" in ids:  # `all` is the faster test, but the valid id 0 fails it too.
        raise ValueError(f"{name} has an empty id at position {ids.index('')}")
    if id_types == {str}:
        return ids
    return list(map(str, ids))


def convert_timestamps(name: str, seconds: Column) -> Array:
    """Convert Unix `seconds` to int64 milliseconds. Errors refer to the argument as `name`."""
    values = np.asarray(seconds)
    if values.ndim != 1 or values.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be Unix seconds, as numbers, not {seconds!r:.60}")
    float_seconds = values.astype(np.float64)
    is_invalid = ~(np.abs(float_seconds) < _MAX_UNIX_SECONDS)  # Negated so that NaN is invalid.
    if is_invalid.any():
        raise ValueError(
            f"{name} must be Unix seconds, and {values[is_invalid][0]} is not; divide milliseconds by 1000"
        )
    milliseconds: Array = np.rint(float_seconds * SECOND).astype(np.int64)
    return milliseconds


def check_lengths(**columns: Sized) -> None:
    """Raise ValueError unless all `columns` have the same length."""
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the arguments must be equally long, and their lengths are {lengths}")
