"""The keys of the events and rejections that freshrec produces.

Compaction keeps one record for each key, and no event replaces an earlier one: an item message is a partial
update. So every record has a unique key, and a separate partition key keeps related records in order.
"""

import secrets
from collections.abc import Sequence

import msgspec

from recommender.user_ids import normalize_user_id
from streams.kafka.producer import ProducerRecord
from streams.messages.record_batch import RecordKind
from streams.messages.schemas import MAX_ID_LENGTH

_KEY_PREFIX_BYTES = 12


class _UserReference(msgspec.Struct, gc=False):
    id: str | int = msgspec.field(name="user_id")


class _ItemReference(msgspec.Struct, gc=False):
    id: str | int = msgspec.field(name="item_id")


_decode_user_reference = msgspec.json.Decoder(_UserReference).decode
_decode_item_reference = msgspec.json.Decoder(_ItemReference).decode


def create_unique_records(values: Sequence[bytes | None]) -> list[ProducerRecord]:
    """Return a record for each of `values`, with a random key that no other record has."""
    prefix = secrets.token_urlsafe(_KEY_PREFIX_BYTES).encode()
    return [(b"%b%x" % (prefix, index), value, []) for index, value in enumerate(values)]


def extract_partition_keys(kind: RecordKind, values: Sequence[bytes | None]) -> list[bytes]:
    """Return the item id of each of `values` if `kind` is "items", or else its user id.

    An email address is converted to lower case. A value without a valid id has an empty key.
    """
    is_item = kind == "items"
    decode_reference = _decode_item_reference if is_item else _decode_user_reference
    keys = []
    for value in values:
        try:
            entity_id = str(decode_reference(value or b"").id)[:MAX_ID_LENGTH]
        except ValueError, RecursionError:
            entity_id = ""
        keys.append((entity_id if is_item else normalize_user_id(entity_id)).encode())
    return keys
