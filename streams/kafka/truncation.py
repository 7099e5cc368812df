"""Shorten the JSON output messages that exceed their topic's size limit. Each result matches its schema."""

import msgspec


def truncate_list(value: bytes) -> bytes:
    """Return the list message `value` with the best three quarters of its items, and at least one."""
    message = msgspec.json.decode(value)
    items = message["items"]
    del items[max(len(items) * 3 // 4, 1) :]
    item_ids = {item["item_id"] for item in items}
    message["added"] = [item_id for item_id in message["added"] if item_id in item_ids]
    return msgspec.json.encode(message)


def truncate_notification(value: bytes) -> bytes:
    """Return the notification `value` without its item's title and attributes."""
    return msgspec.json.encode(msgspec.json.decode(value) | {"title": None, "attributes": {}})


def truncate_rejection(value: bytes) -> bytes:
    """Return the rejection `value` with the first half of the record's text, or if none, of its reason."""
    message = msgspec.json.decode(value)
    field = "value" if message["value"] else "reason"
    message[field] = message[field][: len(message[field]) // 2]
    return msgspec.json.encode(message)
