"""Conversion of values that release 0.1.0 wrote, and that are upgraded as they are read."""

from dataclasses import replace

import numpy as np

from recommender.events import Events, ItemChange
from recommender.index.catalogue import encode_attribute_fields
from recommender.json_codec import decode_json
from recommender.native.arrays import Array

_MAX_LEAD_MS = 2**32 - 1


def upgrade_events(events: Events, migrated_at: int) -> Events:
    """Return the `events` of a log entry as the migration at `migrated_at` (Unix milliseconds) stores them.

    Log entries cannot be rewritten, and replaying one unchanged would undo the migration.
    """
    set_leads(events.lines, migrated_at)
    item_changes = []
    for change in map(split_attributes, events.item_changes):
        time, sequence = clamp_change_time(change.time, migrated_at)
        item_changes.append(change._replace(time=time, sequence=sequence))
    return replace(events, item_changes=item_changes).normalize_user_ids()


def set_leads(lines: Array, migrated_at: int) -> None:
    """Set `lead_ms` in the INTERACTION_LINE `lines`, so that none counts as arriving after `migrated_at`."""
    lines["lead_ms"] = np.clip(lines["time"] - migrated_at, 0, _MAX_LEAD_MS)


def clamp_change_time(time: int, migrated_at: int) -> tuple[int, int]:
    """Return an item change's `time`, limited to `migrated_at`, and a sequence that keeps changes' order."""
    return min(time, migrated_at), max(time - migrated_at, 0)


def split_attributes(change: ItemChange) -> ItemChange:
    """Return `change` with format 1's single JSON field `attributes` as one field for each key."""
    if "attributes" not in change.fields:
        return change
    fields = dict(change.fields)
    attributes = decode_json(fields.pop("attributes").encode())
    return change._replace(fields=fields | encode_attribute_fields(attributes, null_removes=False))
