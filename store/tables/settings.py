"""The settings that all workers must share. The store holds them, and log entries signal each change."""

from typing import Any, NamedTuple

import orjson
from pydantic import ValidationError

from recommender.events import DAY
from recommender.settings import Settings
from store.core.store import STORE_REPLACED_MESSAGE, Store
from store.core.worker_name import get_worker_name
from store.errors import NewerStoreError, StoreLostError

_RESTORED_VERSION = 1  # above a default's version, and below that of any given value


class SharedSettings(Settings):
    """The recommender's settings, plus those that control the stream time and retention."""

    at: int | None = None  # the pinned stream time, in Unix milliseconds
    retention: float | None = None  # days

    def get_changed_values(self, previous: SharedSettings) -> dict[str, Any]:
        """Return the values that differ from those of `previous`, by field name."""
        return {name: value for name, value in self if value != getattr(previous, name)}


class VersionedSettings(NamedTuple):
    """Shared settings with a version for each. Of two values of a setting, the higher version wins."""

    settings: SharedSettings
    versions: dict[str, int]  # by name: when the value was given, in Unix milliseconds, or 0 for a default
    restored_at: int = 0  # when a worker first opened the store after its last restore


class SettingsSnapshot(NamedTuple):
    """The stored settings at one instant."""

    versioned_settings: VersionedSettings | None  # None in a new or emptied store
    stamp: bytes  # Every write changes it.
    next_version: int  # Redis's time in Unix milliseconds, or more if a stored version is not below that
    changed_at: int  # the time of the last change of a value, in Unix milliseconds


class GivenSettings(NamedTuple):
    """The shared settings that a worker was started with."""

    values: dict[str, Any]  # JSON values, by name
    registered_at: int  # Unix milliseconds


def get_given_values(settings: Settings) -> dict[str, Any]:
    """Return the JSON values of the shared fields that were set explicitly in `settings`, by name."""
    return settings.model_dump(mode="json", include=set(SharedSettings.model_fields), exclude_unset=True)


async def read_settings(store: Store) -> tuple[VersionedSettings, int]:
    """Return the stored settings, and the time of their last change in Unix milliseconds."""
    snapshot = await read_settings_snapshot(store)
    if snapshot.versioned_settings is None:
        raise StoreLostError(STORE_REPLACED_MESSAGE)
    return snapshot.versioned_settings, snapshot.changed_at


async def read_settings_snapshot(store: Store) -> SettingsSnapshot:
    """Return the stored settings, if any. Raise `NewerStoreError` if this release cannot use them."""
    settings_json, stamp, versions_json, restored_at, changed_at = await store.redis.hmget(
        store.keys.meta, "settings", "settings_stamp", "settings_versions", "restored_at", "settings_at"
    )
    seconds, microseconds = await store.redis.time()
    next_version = max(seconds * 1000 + microseconds // 1000, int(stamp or 0) + 1)
    if settings_json is None:
        return SettingsSnapshot(None, stamp or b"", next_version, 0)

    if stamp == b"0":  # `restore_store` writes this stamp.
        versions = dict.fromkeys(SharedSettings.model_fields, _RESTORED_VERSION)
        restored_at = next_version
    elif versions_json is None:  # Format 1 has one version for all settings.
        versions = dict.fromkeys(SharedSettings.model_fields, int(stamp))
    else:
        versions = dict.fromkeys(SharedSettings.model_fields, 0) | orjson.loads(versions_json)
    versioned_settings = VersionedSettings(_decode_settings(settings_json), versions, int(restored_at or 0))
    return SettingsSnapshot(versioned_settings, stamp, next_version, int(changed_at))


async def try_write_settings(
    store: Store, snapshot: SettingsSnapshot, new_settings: VersionedSettings, given_values: dict[str, Any]
) -> bool:
    """Store `new_settings`, and register `given_values` as this worker's.

    Return False, and write nothing, if another worker has written since `snapshot` was read.
    """
    settings = new_settings.settings
    retention_ms = max(round(settings.retention * DAY), 1) if settings.retention else ""
    is_written = await store.run_script(
        "settings",
        snapshot.stamp,
        max(snapshot.next_version, *new_settings.versions.values()),
        settings.model_dump_json(),
        settings.at or "",
        retention_ms,
        orjson.dumps(new_settings.versions),
        new_settings.restored_at,
        get_worker_name(),
        orjson.dumps([given_values, snapshot.next_version]),
    )
    return bool(is_written)


async def read_given_settings(store: Store) -> dict[str, GivenSettings]:
    """Return each registered worker's given settings, by worker name. A crashed worker may be among them."""
    entries = await store.redis.hgetall(store.keys.given_settings)
    return {name.decode(): GivenSettings(*orjson.loads(entry)) for name, entry in entries.items()}


async def delete_given_settings(store: Store, worker_name: str) -> None:
    """Unregister the given settings of `worker_name`."""
    await store.redis.hdel(store.keys.given_settings, worker_name)


def _decode_settings(settings_json: bytes) -> SharedSettings:
    try:
        return SharedSettings.model_validate_json(settings_json)
    except ValidationError as error:
        error_location = error.errors()[0]["loc"]
        field_name = error_location[0] if error_location else ""
        raise NewerStoreError(
            f"A later release has stored settings that this one cannot use ({field_name}). Upgrade freshrec."
        ) from None
