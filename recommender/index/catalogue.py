"""Item metadata, merged field by field so that the result is independent of the order of the changes."""

import zlib
from typing import Any, NamedTuple

from recommender.events import MAX_TIME, ItemChange
from recommender.json_codec import decode_json, encode_json

# Each attribute is a field of its own, named with this prefix. Its value is JSON text, or _REMOVED.
ATTRIBUTE_PREFIX = "attributes."
_REMOVED = ""


class FieldVersion(NamedTuple):
    """A field's value, with the time and sequence number of the change that set it. The greatest wins."""

    time: int
    sequence: int
    value: Any


ItemFields = dict[str, FieldVersion]


def encode_attribute_fields(attributes: dict[str, Any], *, null_removes: bool = True) -> dict[str, str]:
    """Return the fields of an `ItemChange` that sets `attributes`.

    Canonical JSON text is comparable, which breaks ties, and later code does not recurse into its nesting.
    """
    return {
        ATTRIBUTE_PREFIX + key: _REMOVED
        if value is None and null_removes
        else encode_json(value, sort_keys=True).decode()
        for key, value in attributes.items()
    }


class Catalogue(dict[str, ItemFields]):
    """The fields of each item, by item id."""

    def apply_change(self, change: ItemChange) -> None:
        """Merge `change`. For each field the latest time wins, then sequence, then the greater value."""
        fields = self.setdefault(change.item_id, {})
        for name, value in change.fields.items():
            version = FieldVersion(change.time, change.sequence, value)
            if name not in fields or version > fields[name]:
                fields[name] = version

    def get_launch_time(self, item_id: str) -> int:
        """Return the `launched_at` of `item_id` in Unix milliseconds, or MAX_TIME if it is not set."""
        return int(self.get_value(item_id, "launched_at", MAX_TIME))

    def is_offered(self, item_id: str) -> bool:
        """Return True if `item_id` is available and recommendable. Both default to True."""
        return bool(
            self.get_value(item_id, "available", True) and self.get_value(item_id, "recommendable", True)
        )

    def compute_category_hashes(self, item_id: str) -> tuple[int, int]:
        """Return non-zero hashes of the first and last categories of `item_id`, or zeros if it has none.

        In a category path, these are the most general and the most specific.
        """
        categories = self.get_value(item_id, "categories", [])
        if not categories:
            return 0, 0
        return _hash_category(categories[0]), _hash_category(categories[-1])

    def get_value(self, item_id: str, name: str, default: Any = None) -> Any:
        """Return the field `name` of `item_id`, or `default` if it is not set."""
        fields = self.get(item_id)
        if fields and name in fields:
            return fields[name].value
        return default

    def encode_attributes(self, item_id: str) -> bytes:
        """Return the attributes of `item_id` as JSON with sorted keys, or no bytes if it has none."""
        members = [
            encode_json(name.removeprefix(ATTRIBUTE_PREFIX)) + b":" + version.value.encode()
            for name, version in sorted(self.get(item_id, {}).items())
            if name.startswith(ATTRIBUTE_PREFIX) and version.value != _REMOVED
        ]
        return b"{" + b",".join(members) + b"}" if members else b""

    def get_attributes(self, item_id: str) -> dict[str, Any]:
        """Return the decoded attributes of `item_id`."""
        attributes: dict[str, Any] = decode_json(self.encode_attributes(item_id) or b"{}")
        return attributes


def _hash_category(name: str) -> int:
    return zlib.crc32(name.encode()) | 1  # 0 is reserved for "no category".
