"""The prior derives from the feature table, and stored weights load by feature name."""

import base64
import json
import struct
import zlib

import numpy as np
import pytest

from recommender import Settings
from recommender.blend.feature_table import (
    FEATURES,
    FORMAT_1_FEATURE_NAMES,
    Feature,
    FeatureKind,
    get_candidate_feature_row,
    get_user_feature_index,
)
from recommender.blend.model import Model
from recommender.blend.ranker import BlendRanker
from recommender.blend.serialization import InvalidWeightsError, dump_model, load_model
from recommender.index.index import Index
from tests.release.snapshots import FIXTURE_DIRECTORY

FORMAT_1_FEATURES = [Feature(name, FeatureKind.CANDIDATE, 0.0) for name in FORMAT_1_FEATURE_NAMES]
NEW_FEATURE = Feature("new_feature", FeatureKind.CANDIDATE, 0.5)
FEATURE_LISTS = {
    "unchanged": FEATURES,
    "added": (*FEATURES[:5], NEW_FEATURE, *FEATURES[5:]),
    "removed": FEATURES[:3] + FEATURES[4:],
    "replaced": (NEW_FEATURE, *FEATURES[1:]),
    "reordered": FEATURES[::-1],
}
parametrize_features = pytest.mark.parametrize("features", FEATURE_LISTS.values(), ids=list(FEATURE_LISTS))


def make_random_model(features=FEATURES, seed=0):
    generator = np.random.default_rng(seed)
    model = Model.from_prior(features)
    for matrix in model[:3]:
        matrix[:] = generator.uniform(0.1, 1, matrix.shape)
    model.step_count[0] = 1000 + seed
    return model


def get_raw_bytes(model):
    """Return the arrays as release 0.1.0 stored them."""
    return b"".join(array.tobytes() for array in model)


def get_columns_by_name(model, features):
    """Return `{name: bytes of that column in all three matrices}`."""
    names = [feature.name for feature in features] + ["bias", "output_weight"]
    matrices = np.array(model[:3])
    return {name: matrices[:, :, column].tobytes() for column, name in enumerate(names)}


def make_blob(arrays, schema):
    """Return a blob with a valid checksum, in the documented layout."""
    encoded_schema = schema if isinstance(schema, bytes) else json.dumps(schema).encode()
    body = arrays + encoded_schema
    return body + struct.pack("<II", len(encoded_schema), zlib.crc32(body)) + b"BLENDWT1"


def replace_bytes(blob, offset, replacement):
    return blob[:offset] + replacement + blob[offset + len(replacement) :]


def test_prior_equals_format_1_prior():
    weights = np.random.RandomState(0).normal(0, 0.25, (33, 36)).astype(np.float32)
    weights[:, 35] = 0
    weights[0] = [0.15] * 12 + [0.25] * 6 + [0, 0, 0, 1, 1] + [0] * 13
    expected_model = Model(weights, weights, np.full_like(weights, 0.5), np.zeros(1, np.int64))
    expected = get_columns_by_name(expected_model, FORMAT_1_FEATURES)
    actual = get_columns_by_name(Model.from_prior(), FEATURES)
    for name in actual.keys() & expected.keys():
        assert actual[name] == expected[name], name


@parametrize_features
def test_prior_is_independent_of_other_features(features):
    expected = get_columns_by_name(Model.from_prior(), FEATURES)
    actual = get_columns_by_name(Model.from_prior(features), features)
    for name in actual.keys() - {NEW_FEATURE.name}:
        assert actual[name] == expected[name], name


def test_new_feature_has_only_a_linear_prior():
    model = Model.from_prior((NEW_FEATURE, *FEATURES))
    assert model.weights[0, 0] == NEW_FEATURE.prior
    assert not model.weights[1:, 0].any()


def test_index_lookup_rejects_wrong_kind():
    with pytest.raises(ValueError, match="user_idle_time"):
        get_candidate_feature_row("user_idle_time")
    with pytest.raises(ValueError, match="item_age"):
        get_user_feature_index("item_age")


@parametrize_features
def test_load_matches_features_by_name(features):
    """Stored features get their stored columns, and the others get their prior, whatever the model held."""
    stored_model = make_random_model()
    model = make_random_model(features, seed=1)
    load_model(model, dump_model(stored_model), features)
    stored = get_columns_by_name(stored_model, FEATURES)
    prior = get_columns_by_name(Model.from_prior(features), features)
    assert get_columns_by_name(model, features) == {name: stored.get(name, prior[name]) for name in prior}
    assert model.step_count[0] == stored_model.step_count[0]


@pytest.fixture(scope="module")
def released_blob():
    """The weights that release 0.1.0 wrote."""
    expected = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text(encoding="utf-8"))
    return base64.b64decode(expected["opened"]["weights"])


def test_format_1_blob_loads_bit_identically(released_blob):
    model = make_random_model(FORMAT_1_FEATURES)
    load_model(model, released_blob, FORMAT_1_FEATURES)
    assert get_raw_bytes(model) == released_blob


@parametrize_features
def test_format_1_blob_loads_by_name(released_blob, features):
    matrices = np.frombuffer(released_blob[:-8], np.float32).reshape(3, 33, 36)
    stored = get_columns_by_name(matrices, FORMAT_1_FEATURES)
    prior = get_columns_by_name(Model.from_prior(features), features)
    model = make_random_model(features)
    load_model(model, released_blob, features)
    assert get_columns_by_name(model, features) == {name: stored.get(name, prior[name]) for name in prior}


def test_dump_starts_with_format_1_layout():
    """Release 0.1.0 reads a prefix of the blob, so it can share a store with this version."""
    model = make_random_model(FORMAT_1_FEATURES)
    assert dump_model(model, FORMAT_1_FEATURES).startswith(get_raw_bytes(model))


ARRAYS = get_raw_bytes(make_random_model(FORMAT_1_FEATURES))
NAMES = list(FORMAT_1_FEATURE_NAMES)
SCHEMA = {"feature_names": NAMES, "shape": [33, 36]}
BLOB = make_blob(ARRAYS, SCHEMA)
INVALID_BLOBS = {
    "empty": (b"", "no schema"),
    "magic_only": (BLOB[-8:], "no schema"),
    "truncated": (BLOB[:-1], "no schema"),
    "extended": (BLOB + b"\0", "no schema"),
    "missing_start": (BLOB[4:], "checksum"),
    "changed_weight": (replace_bytes(BLOB, 100, bytes(4)), "checksum"),
    "changed_name": (BLOB.replace(b"item_age", b"item_agf"), "checksum"),
    "schema_size_too_large": (replace_bytes(BLOB, len(BLOB) - 16, b"\xff" * 4), "schema size"),
    "invalid_json": (make_blob(ARRAYS, b"{"), "not valid JSON"),
    "missing_shape": (make_blob(ARRAYS, {"feature_names": NAMES}), "schema needs"),
    "non_string_name": (make_blob(ARRAYS, SCHEMA | {"feature_names": [[], *NAMES[1:]]}), "schema needs"),
    "duplicate_name": (make_blob(ARRAYS, SCHEMA | {"feature_names": [NAMES[1], *NAMES[1:]]}), "duplicate"),
    "wrong_unit_count": (make_blob(ARRAYS, SCHEMA | {"shape": [30, 36]}), r"shape is \(30, 36\)"),
    "wrong_name_count": (make_blob(ARRAYS, SCHEMA | {"feature_names": NAMES[1:]}), r"expected \(33, 35\)"),
    "short_arrays": (make_blob(ARRAYS[4:], SCHEMA), "arrays have"),
    "format_1_truncated": (ARRAYS[:-4], "store format 1"),
    "format_1_extended": (ARRAYS + bytes(4), "store format 1"),
    "format_1_nan": (replace_bytes(ARRAYS, 0, struct.pack("<f", np.nan)), "not finite"),
    "format_1_zeroed": (bytes(len(ARRAYS)), "not positive"),
    "format_1_negative_step_count": (ARRAYS[:-8] + struct.pack("<q", -1), "negative"),
}


def test_documented_layout_loads():
    model = Model.from_prior(FORMAT_1_FEATURES)
    load_model(model, BLOB, FORMAT_1_FEATURES)
    assert get_raw_bytes(model) == ARRAYS


@pytest.mark.parametrize(("blob", "message"), INVALID_BLOBS.values(), ids=list(INVALID_BLOBS))
def test_invalid_blob_raises_and_leaves_model_unchanged(blob, message):
    model = make_random_model(seed=1)
    expected = get_raw_bytes(model)
    with pytest.raises(InvalidWeightsError, match=message):
        load_model(model, blob)
    assert get_raw_bytes(model) == expected


def test_ranker_round_trips_weights():
    ranker = BlendRanker(Index(Settings()))
    blob = dump_model(make_random_model())
    ranker.load_weights(blob)
    with pytest.raises(InvalidWeightsError):
        ranker.load_weights(blob[:-1])
    assert ranker.dump_weights() == blob
