"""Generate the AsyncAPI document of the Kafka topics, and the JSON Schema of each topic's messages."""

from importlib.metadata import version
from typing import Any

import msgspec

from streams.common.settings import StreamSettings, TopicRole
from streams.messages.schemas import ItemMessage, ListMessage, Notification, PurchaseMessage, Rejection

_MODELS_BY_TOPIC: dict[TopicRole, type] = {
    "purchases": PurchaseMessage,
    "items": ItemMessage,
    "recommendations": ListMessage,
    "notifications": Notification,
    "rejected": Rejection,
}
_INPUT_TOPICS = ("purchases", "items")
SCHEMA_REF_TEMPLATE = "#/components/schemas/{name}"
_USER_KEY_BINDING = {"kafka": {"key": {"type": "string", "description": "The user's id."}}}
_TOMBSTONE_MESSAGE = {
    "summary": "The user is erased. The record has no value.",
    "payload": {"type": "null"},
    "headers": {"type": "object", "properties": {"version": {"type": "string", "pattern": "^[0-9]+$"}}},
    "bindings": _USER_KEY_BINDING,
}


def build_json_schema(topic: TopicRole) -> dict[str, Any]:
    """Return the standalone JSON Schema of the messages on `topic`."""
    schema = msgspec.json.schema(_MODELS_BY_TOPIC[topic])
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def build_asyncapi_document(settings: StreamSettings) -> dict[str, Any]:
    """Return the AsyncAPI 3.0 document, with the topic names from `settings`."""
    payloads, schemas = msgspec.json.schema_components(
        _MODELS_BY_TOPIC.values(), ref_template=SCHEMA_REF_TEMPLATE
    )
    channels: dict[str, Any] = {
        topic: {"address": settings.get_topic_name(topic), "messages": {model.__name__: {"payload": payload}}}
        for (topic, model), payload in zip(_MODELS_BY_TOPIC.items(), payloads, strict=True)
    }
    channels["recommendations"]["messages"]["ListMessage"]["bindings"] = _USER_KEY_BINDING
    channels["recommendations"]["messages"]["Tombstone"] = _TOMBSTONE_MESSAGE
    channels["notifications"]["messages"]["Notification"]["bindings"] = _USER_KEY_BINDING
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "freshrec",
            "version": version("freshrec"),
            "description": "Delivery is at least once.",
        },
        "defaultContentType": "application/json",
        "channels": channels,
        "operations": {
            topic: {
                "action": "receive" if topic in _INPUT_TOPICS else "send",
                "channel": {"$ref": f"#/channels/{topic}"},
            }
            for topic in channels
        },
        "components": {"schemas": schemas},
    }
