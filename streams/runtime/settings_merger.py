"""Merge the shared settings that a process was given into the stored ones, and log each change."""

import logging
from typing import Any

import orjson
from pydantic import ValidationError

from store.core.store import Store
from store.core.worker_name import get_worker_name
from store.errors import StoreError
from store.event_log.reader import read_reader_positions
from store.tables.settings import (
    SettingsSnapshot,
    SharedSettings,
    VersionedSettings,
    delete_given_settings,
    read_given_settings,
    read_settings_snapshot,
    try_write_settings,
)
from streams.messages.timestamps import format_time

_log = logging.getLogger(__name__)

_DEFAULTS = VersionedSettings(SharedSettings(), dict.fromkeys(SharedSettings.model_fields, 0))
_TABLE_SETTINGS = ("purchase_boundaries", "launch_boundaries", "table")  # They are valid only together.
_STARTUP_TIMEOUT_MS = 120_000  # A starting worker may compile kernels before it registers as a log reader.


class SettingsMerger:
    """Applies `given_values`, the JSON values of shared settings by name, to a store at each connection.

    - At the first connection, they replace the stored values. Other settings stay unchanged.
    - If Redis was emptied or lost writes, the newer values that were last in force are stored again.
    - After a restore, only the given values that were still in force replace the restored ones.

    A stored `at` that no running worker was given is unset, since it would stop the stream time forever.
    With `is_only_worker`, every other registered worker is known to have ended.
    """

    def __init__(self, given_values: dict[str, Any], *, is_only_worker: bool = False) -> None:
        self._given_values = given_values
        self._is_only_worker = is_only_worker
        self._last_in_force: VersionedSettings | None = None

    async def apply_settings(self, store: Store) -> None:
        """Write the merged settings to `store`. Raise `StoreError` if the given ones make them invalid."""
        while True:
            snapshot = await read_settings_snapshot(store)
            other_pins = await self._read_other_pins(store, snapshot.next_version)
            merged = self._merge_settings(snapshot, other_pins)
            if await try_write_settings(store, snapshot, merged, self._given_values):
                break
        if snapshot.versioned_settings or self._last_in_force:
            _log_changes((snapshot.versioned_settings or _DEFAULTS).settings, merged.settings)
        self._last_in_force = merged

    def record_settings_in_force(self, versioned_settings: VersionedSettings) -> None:
        """Remember `versioned_settings`, which other workers may have changed, for the next connection."""
        self._last_in_force = versioned_settings

    async def unregister_worker(self, store: Store) -> None:
        """Delete the record of this worker's given settings from `store`."""
        await delete_given_settings(store, get_worker_name())

    async def _read_other_pins(self, store: Store, now: int) -> set[int | None]:
        """Return the `at` of each other running worker, and unregister the workers that have ended."""
        given_settings = await read_given_settings(store)
        given_settings.pop(get_worker_name(), None)
        reader_positions = await read_reader_positions(store)
        pins = set()
        for worker_name, given in given_settings.items():
            is_running = worker_name in reader_positions or now < given.registered_at + _STARTUP_TIMEOUT_MS
            if is_running and not self._is_only_worker:
                pins.add(given.values.get("at"))
            else:
                await delete_given_settings(store, worker_name)
        return pins

    def _merge_settings(self, snapshot: SettingsSnapshot, other_pins: set[int | None]) -> VersionedSettings:
        stored = snapshot.versioned_settings or _DEFAULTS
        previous = self._last_in_force
        values = stored.settings.model_dump(mode="json")
        versions = dict(stored.versions)
        is_new_lineage = previous is None or stored.restored_at > previous.restored_at
        if is_new_lineage and values["at"] is not None and values["at"] not in other_pins:
            values["at"] = None
            versions["at"] += 1  # A reconnecting worker's own pin outranks a restored one, and so this too.

        if previous is None:
            values |= self._given_values
            versions |= dict.fromkeys(self._given_values, snapshot.next_version)
            return VersionedSettings(_validate_settings(values), versions, stored.restored_at)

        previous_values = previous.settings.model_dump(mode="json")
        for name, value in previous_values.items():
            is_given = name in self._given_values and self._given_values[name] == value
            if previous.versions[name] > versions[name] and (is_given or not is_new_lineage):
                values[name] = value
                versions[name] = previous.versions[name]
        try:
            settings = SharedSettings(**values)
        except ValidationError:  # A running worker must not fail, so the table that was in force is kept.
            settings = SharedSettings(**(values | {name: previous_values[name] for name in _TABLE_SETTINGS}))
            versions |= dict.fromkeys(_TABLE_SETTINGS, snapshot.next_version)
        return VersionedSettings(settings, versions, max(stored.restored_at, previous.restored_at))


def format_setting_value(name: str, value: Any) -> str:
    """Return `value` of the shared setting `name` as it would be written in a flag."""
    if value is None:
        return "none"
    if name == "at":
        return format_time(value)
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def _validate_settings(values: dict[str, Any]) -> SharedSettings:
    try:
        return SharedSettings(**values)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise StoreError(
            f"The given settings conflict with the stored ones: {cause}. "
            "Give --purchase-boundaries, --launch-boundaries and --table together."
        ) from None


def _log_changes(old_settings: SharedSettings, new_settings: SharedSettings) -> None:
    for name, value in new_settings.get_changed_values(old_settings).items():
        fields = {
            "event": "setting_changed",
            "setting": name,
            "old": format_setting_value(name, getattr(old_settings, name)),
            "new": format_setting_value(name, value),
        }
        _log.info("Changed the stored setting %(setting)s from %(old)s to %(new)s.", fields)
