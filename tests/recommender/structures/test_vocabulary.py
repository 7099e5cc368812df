"""The mappings between ids and indexes, against a dict."""

import zlib

import numpy as np
import pytest

from recommender.structures.vocabulary import UNKNOWN, CachedVocabulary, CompactVocabulary

EDGE_CASE_IDS = [
    "",
    "\0",
    "\0\0",
    "a\0b",
    "ÿ",
    "\ud83d",
    "\ude00",
    "\ud83d\ude00",
    "😀",
    "x" * 1000,
    "12345678",
]


@pytest.mark.parametrize("vocabulary_class", [CachedVocabulary, CompactVocabulary])
def test_vocabulary_matches_dict(vocabulary_class):
    rng = np.random.default_rng(0)
    all_ids = EDGE_CASE_IDS + [f"u{index}" for index in range(5000)]
    batches = [[], EDGE_CASE_IDS[:4]]
    for _ in range(30):
        batches.append([all_ids[index] for index in rng.integers(len(all_ids), size=300)])
    batches.append(EDGE_CASE_IDS)

    vocabulary = vocabulary_class()
    indexes = {}
    for batch in batches:
        assert vocabulary.get_indexes(batch).tolist() == [indexes.get(id_, UNKNOWN) for id_ in batch]
        assert vocabulary.add(batch).tolist() == [indexes.setdefault(id_, len(indexes)) for id_ in batch]

    assert vocabulary.ids[: len(vocabulary)].tolist() == list(indexes)
    assert [vocabulary.ids[indexes[id_]] for id_ in EDGE_CASE_IDS] == EDGE_CASE_IDS
    assert vocabulary.ids[np.array([[1, UNKNOWN]], np.int32)].tolist() == [["\0", None]]
    expected_hashes = [zlib.crc32(id_.encode(errors="surrogatepass")) for id_ in indexes]
    assert vocabulary.hashes[: len(vocabulary)].tolist() == expected_hashes


@pytest.mark.parametrize("deleted_id", ["secret", "", "\0\0"])
def test_delete_overwrites_id(deleted_id):
    """Adding the id again gives it a new index."""
    vocabulary = CompactVocabulary()
    vocabulary.add([deleted_id, "other"])
    vocabulary.delete(0)
    assert b"secret" not in vocabulary.id_strings.text.tobytes()
    assert vocabulary.ids[:].tolist() == ["", "other"]
    assert vocabulary.get_indexes([deleted_id, "\0" * len(deleted_id)]).tolist() == [UNKNOWN, UNKNOWN]
    vocabulary.add([str(index) for index in range(100)])
    assert vocabulary.add([deleted_id, "other"]).tolist() == [102, 1]
