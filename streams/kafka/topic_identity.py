"""Determine which topic a stored offset refers to, since a recreated topic has the same name.

A topic id is `CLUSTER/UUID`, from Kafka's metadata. If the broker is too old to report it, and in the stores
of release 0.1.0, it is a commit token: a random string in the metadata of the group's commits. Kafka deletes
those with the topic, but also when they expire. So a different token does not prove a different topic.
"""

import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, override

from aiokafka.errors import TopicAuthorizationFailedError, for_code
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Int64, Schema

from streams.kafka.cursors import Cursor

_METADATA_API_KEY = 3
_METADATA_VERSION = 10  # the first with topic ids, which aiokafka does not implement
_STRING = CompactString("utf-8")
_UUID = Schema(("high", Int64), ("low", Int64))
_NULL_UUID = (0, 0)

_BROKERS = CompactArray(
    ("node_id", Int32), ("host", _STRING), ("port", Int32), ("rack", _STRING), tagged_fields=()
)
_PARTITIONS = CompactArray(
    ("error_code", Int16),
    ("partition_index", Int32),
    ("leader_id", Int32),
    ("leader_epoch", Int32),
    ("replica_nodes", CompactArray(Int32)),
    ("isr_nodes", CompactArray(Int32)),
    ("offline_replicas", CompactArray(Int32)),
    tagged_fields=(),
)
_TOPICS = CompactArray(
    ("error_code", Int16),
    ("name", _STRING),
    ("topic_id", _UUID),
    ("is_internal", Boolean),
    ("partitions", _PARTITIONS),
    ("topic_authorized_operations", Int32),
    tagged_fields=(),
)


class _MetadataResponse(Response):  # type: ignore[misc]
    API_KEY = _METADATA_API_KEY
    API_VERSION = _METADATA_VERSION
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        ("brokers", _BROKERS),
        ("cluster_id", _STRING),
        ("controller_id", Int32),
        ("topics", _TOPICS),
        ("cluster_authorized_operations", Int32),
        tagged_fields=(),
    )


class _MetadataRequestStruct(RequestStruct):  # type: ignore[misc]
    API_KEY = _METADATA_API_KEY
    API_VERSION = _METADATA_VERSION
    RESPONSE_TYPE = _MetadataResponse
    SCHEMA = Schema(
        ("topics", CompactArray(("topic_id", _UUID), ("name", _STRING), tagged_fields=())),
        ("allow_auto_topic_creation", Boolean),
        ("include_cluster_authorized_operations", Boolean),
        ("include_topic_authorized_operations", Boolean),
        tagged_fields=(),
    )


class _MetadataRequest(Request[_MetadataRequestStruct]):  # type: ignore[misc]
    API_KEY = _METADATA_API_KEY

    def __init__(self, topics: Iterable[str]) -> None:
        self._topics = [(_NULL_UUID, topic) for topic in topics]

    @override
    def build(self, request_struct_class: Any) -> Any:
        return request_struct_class(self._topics, False, False, False)


def create_commit_token() -> str:
    """Return a new random commit token."""
    return secrets.token_hex(8)


async def fetch_topic_ids(
    send_request: Callable[[Any], Awaitable[Any]], topics: Iterable[str]
) -> dict[str, str]:
    """Return the id of each of `topics` that has one in Kafka. Raise `KafkaError` for a missing topic."""
    try:
        response = await send_request(_MetadataRequest(topics))
    except NotImplementedError:  # The broker does not support `_METADATA_VERSION`.
        return {}
    topic_ids = {}
    for error_code, name, uuid, *_ in response.topics:
        if error_code == TopicAuthorizationFailedError.errno:
            raise TopicAuthorizationFailedError(name)
        if error_code:
            raise for_code(error_code)(name)
        if uuid != _NULL_UUID:
            topic_ids[name] = f"{response.cluster_id}/{_UUID.encode(uuid).hex()}"
    return topic_ids


def find_required_offset(cursor: Cursor, topic_id: str, *, retained_offsets: range, has_commit: bool) -> int:
    """Return the offset from which deleted records count as lost, if `cursor` does not match `topic_id`.

    `retained_offsets` are those that Kafka has, and `has_commit` is True if the group has read any record.
    """
    if not cursor.topic_id and not cursor.stored_offset:
        # Either Redis has lost its data, or this is the first read, before which nothing counts as lost.
        return 0 if has_commit else retained_offsets.start
    stored_cluster_id = cursor.topic_id.rpartition("/")[0]
    cluster_id = topic_id.rpartition("/")[0]
    if stored_cluster_id and cluster_id:
        # Another cluster's topic is usually a mirror, whose deleted records the store already has.
        return 0 if stored_cluster_id == cluster_id else retained_offsets.start
    # The token is gone. Unless the topic is shorter than before, it may be the same one.
    return 0 if retained_offsets.stop < cursor.stored_offset else cursor.stored_offset
