"""Serialize a `Model` with its feature names, and load it by name. All numbers are little-endian.

A blob consists of:

1. The arrays: `averaged_weights`, `weights` and `squared_gradient_sums` (float32, row-major), and
   `step_count` (int64).
2. The schema, as JSON: `feature_names` in column order, and the `shape` of each matrix.
3. The schema's size (uint32), the CRC-32 of parts 1 and 2 (uint32), and `_MAGIC`.

Release 0.1.0 wrote the arrays alone, for FORMAT_1_FEATURE_NAMES, and ignores any bytes after them. The schema
is a trailer so that this release still reads new blobs correctly, as long as the features are unchanged.
"""

import json
import math
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recommender.blend.feature_table import FEATURES, FORMAT_1_FEATURE_NAMES, Feature
from recommender.blend.model import UNIT_COUNT, UNIT_PARAMETER_COUNT, Model
from recommender.native.arrays import Array

_MAGIC = b"BLENDWT1"
_FOOTER = struct.Struct("<II8s")
_WEIGHT_DTYPE = np.dtype("<f4")
_STEP_COUNT_DTYPE = np.dtype("<i8")
_MATRIX_COUNT = 3


class InvalidWeightsError(ValueError):
    """A blob of weights is damaged, or its shape does not fit the model."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"Cannot load blend's weights: {reason}")


class _Schema(NamedTuple):
    feature_names: Sequence[str]
    shape: tuple[int, ...]  # units, columns

    @property
    def array_byte_count(self) -> int:
        return _MATRIX_COUNT * math.prod(self.shape) * _WEIGHT_DTYPE.itemsize + _STEP_COUNT_DTYPE.itemsize


_FORMAT_1_SCHEMA = _Schema(FORMAT_1_FEATURE_NAMES, (33, 36))
FORMAT_1_BYTE_COUNT = _FORMAT_1_SCHEMA.array_byte_count


def dump_model(model: Model, features: Sequence[Feature] = FEATURES) -> bytes:
    """Return the blob of `model`, whose columns are `features`. Equal models give equal bytes."""
    arrays = np.array(_get_matrices(model), _WEIGHT_DTYPE).tobytes()
    arrays += model.step_count.astype(_STEP_COUNT_DTYPE).tobytes()
    schema = {"feature_names": [feature.name for feature in features], "shape": model.weights.shape}
    encoded_schema = json.dumps(schema, separators=(",", ":")).encode()
    body = arrays + encoded_schema
    return body + _FOOTER.pack(len(encoded_schema), zlib.crc32(body), _MAGIC)


def load_model(model: Model, blob: bytes, features: Sequence[Feature] = FEATURES) -> None:
    """Overwrite `model`, whose columns are `features`, in place from `blob`.

    A feature that `blob` lacks is set to its prior, and one that is not in `features` is ignored.
    Raise InvalidWeightsError, and leave `model` unchanged, if `blob` is damaged or has the wrong shape.
    """
    schema, arrays = _split_blob(blob)
    _validate_schema(schema, len(arrays))
    stored_matrices, step_count = _decode_arrays(schema, arrays)

    stored_columns = {name: column for column, name in enumerate(schema.feature_names)}
    matrices = np.array(_get_matrices(Model.from_prior(features)))
    for column, feature in enumerate(features):
        if feature.name in stored_columns:
            matrices[:, :, column] = stored_matrices[:, :, stored_columns[feature.name]]
    matrices[:, :, -UNIT_PARAMETER_COUNT:] = stored_matrices[:, :, -UNIT_PARAMETER_COUNT:]

    for target, source in zip(_get_matrices(model), matrices, strict=True):
        target[:] = source
    model.step_count[0] = step_count


def _get_matrices(model: Model) -> tuple[Array, Array, Array]:
    return model.averaged_weights, model.weights, model.squared_gradient_sums


def _split_blob(blob: bytes) -> tuple[_Schema, bytes]:
    """Verify the checksum of `blob`, and return its schema and the bytes of its arrays."""
    if len(blob) < _FOOTER.size or not blob.endswith(_MAGIC):
        if len(blob) != FORMAT_1_BYTE_COUNT:
            raise InvalidWeightsError(
                f"the blob has no schema, and its size is {len(blob)} bytes instead of "
                f"the {FORMAT_1_BYTE_COUNT} of store format 1"
            )
        return _FORMAT_1_SCHEMA, blob
    body = blob[: -_FOOTER.size]
    schema_size, checksum, _ = _FOOTER.unpack(blob[-_FOOTER.size :])
    if zlib.crc32(body) != checksum:
        raise InvalidWeightsError("the checksum does not match")
    if schema_size > len(body):
        raise InvalidWeightsError(f"the schema size {schema_size} exceeds the blob's {len(body)} bytes")
    schema_offset = len(body) - schema_size
    return _parse_schema(body[schema_offset:]), body[:schema_offset]


def _parse_schema(encoded_schema: bytes) -> _Schema:
    try:
        schema = json.loads(encoded_schema)
    except ValueError as error:
        raise InvalidWeightsError("the schema is not valid JSON") from error
    match schema:
        case {"feature_names": [*names], "shape": [int(unit_count), int(column_count)]}:
            if all(isinstance(name, str) for name in names):
                return _Schema(names, (unit_count, column_count))
    raise InvalidWeightsError("the schema needs `feature_names` (strings) and `shape` (two integers)")


def _validate_schema(schema: _Schema, array_byte_count: int) -> None:
    if len(set(schema.feature_names)) != len(schema.feature_names):
        raise InvalidWeightsError("the schema has duplicate feature names")
    expected_shape = (UNIT_COUNT, len(schema.feature_names) + UNIT_PARAMETER_COUNT)
    if schema.shape != expected_shape:
        raise InvalidWeightsError(f"the shape is {schema.shape}, expected {expected_shape}")
    if array_byte_count != schema.array_byte_count:
        raise InvalidWeightsError(
            f"the arrays have {array_byte_count} bytes, expected {schema.array_byte_count}"
        )


def _decode_arrays(schema: _Schema, arrays: bytes) -> tuple[Array, int]:
    """Return the stacked matrices and the step count. The range checks are format 1's only damage check."""
    step_count_offset = len(arrays) - _STEP_COUNT_DTYPE.itemsize
    matrices = np.frombuffer(arrays[:step_count_offset], _WEIGHT_DTYPE).reshape(_MATRIX_COUNT, *schema.shape)
    step_count = int(np.frombuffer(arrays[step_count_offset:], _STEP_COUNT_DTYPE)[0])
    _, _, squared_gradient_sums = matrices
    if not np.isfinite(matrices).all():
        raise InvalidWeightsError("a value is not finite")
    if (squared_gradient_sums <= 0).any():
        raise InvalidWeightsError("a squared gradient sum is not positive")
    if step_count < 0:
        raise InvalidWeightsError(f"the step count {step_count} is negative")
    return matrices, step_count
