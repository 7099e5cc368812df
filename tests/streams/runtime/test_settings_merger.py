"""Given settings against stored ones: at a start, after an emptied Redis, and after a restore."""

import asyncio
import logging

import pytest

from store.admin.export import export_chunks
from store.admin.restore import restore_store
from store.core.store import open_store
from store.errors import StoreError
from store.tables.settings import SharedSettings, read_settings
from streams.runtime.settings_merger import SettingsMerger

PIN = 1_700_000_000_000
SMALL_TABLE = {"purchase_boundaries": [7], "launch_boundaries": [7], "table": [[1, 2], [3, 4]]}


class Deployment:
    """Workers that only apply their settings, each under its own name."""

    def __init__(self, url, prefix, monkeypatch):
        self._url = url
        self._prefix = prefix
        self._monkeypatch = monkeypatch
        self._mergers = {}

    async def start_worker(self, name, **given_values):
        self._mergers[name] = SettingsMerger(given_values)
        return await self.connect_worker(name)

    async def connect_worker(self, name):
        """Apply the worker's settings, and return the stored values that are not defaults."""
        async with self._open_store(name) as store:
            await self._mergers[name].apply_settings(store)
            versioned_settings, _ = await read_settings(store)
        return versioned_settings.settings.get_changed_values(SharedSettings())

    async def stop_worker(self, name):
        async with self._open_store(name) as store:
            await self._mergers.pop(name).unregister_worker(store)

    async def export_store(self):
        async with self._open_store() as store:
            return [chunk async for chunk in export_chunks(store)]

    async def replace_store(self, chunks=None):
        """Restore `chunks`, or else empty the store. The workers have adopted its settings before."""
        async with self._open_store() as store:
            versioned_settings, _ = await read_settings(store)
            for merger in self._mergers.values():
                merger.record_settings_in_force(versioned_settings)
            await store.redis.delete(*store.keys)
        await asyncio.sleep(0.01)  # Versions are milliseconds.
        if chunks:
            await restore_store(self._url, self._prefix, chunks, replace=True)

    def _open_store(self, worker_name=""):
        for module in ("store.tables.settings", "streams.runtime.settings_merger"):
            self._monkeypatch.setattr(f"{module}.get_worker_name", lambda: worker_name)
        return open_store(self._url, self._prefix)


@pytest.fixture
def deployment(redis_url, prefix, monkeypatch):
    return Deployment(redis_url, prefix, monkeypatch)


async def test_only_given_settings_change_and_are_logged(deployment, caplog):
    caplog.set_level(logging.INFO)
    initial_values = {"ranker": "paper", "top": 5, "retention": 365}
    await deployment.start_worker("a", **initial_values)
    assert await deployment.start_worker("b") == initial_values
    assert caplog.messages == []
    assert await deployment.start_worker("c", top=10, retention=None) == {"ranker": "paper"}
    assert caplog.messages == [
        "Changed the stored setting top from 5 to 10.",
        "Changed the stored setting retention from 365.0 to none.",
    ]


async def test_reconnection_keeps_newer_settings(deployment):
    await deployment.start_worker("a", top=5)
    await deployment.start_worker("b", top=7)
    assert await deployment.connect_worker("a") == {"top": 7}


async def test_concurrent_starts_lose_no_setting(redis_url, prefix):
    given_values = {"top": 5, "voters": 6, "neighbours": 7}
    async with open_store(redis_url, prefix) as store:
        mergers = [SettingsMerger({name: value}) for name, value in given_values.items()]
        await asyncio.gather(*(merger.apply_settings(store) for merger in mergers))
        versioned_settings, _ = await read_settings(store)
    assert versioned_settings.settings == SharedSettings(**given_values)


async def test_emptied_store_regains_settings_in_force(deployment):
    """A new worker reaches it first, and only its given setting outranks the remembered ones."""
    await deployment.start_worker("a", ranker="paper", top=5)
    await deployment.start_worker("b")
    await deployment.stop_worker("a")
    await deployment.replace_store()
    await deployment.start_worker("c", top=7)
    assert await deployment.connect_worker("b") == {"ranker": "paper", "top": 7}


@pytest.mark.parametrize("worker_names", ["ab", "ba"])
async def test_only_given_settings_replace_restored_ones(deployment, worker_names):
    await deployment.start_worker("old", ranker="trending", top=3, voters=4, at=PIN - 1)
    chunks = await deployment.export_store()
    await deployment.start_worker("old", voters=9)
    await deployment.stop_worker("old")
    await deployment.start_worker("a", ranker="paper", at=PIN)
    await deployment.start_worker("b", top=5)
    await deployment.replace_store(chunks)
    for name in worker_names:
        values = await deployment.connect_worker(name)
    assert values == {"ranker": "paper", "top": 5, "voters": 4, "at": PIN}


async def test_pin_lasts_while_its_worker_runs(deployment):
    await deployment.start_worker("a", at=PIN)
    assert await deployment.start_worker("b") == {"at": PIN}
    await deployment.stop_worker("a")
    assert await deployment.start_worker("b") == {}
    await deployment.start_worker("a", at=PIN)
    assert await deployment.start_worker("b", at=None) == {}


async def test_conflicting_table_changes_nothing(deployment):
    stored_values = await deployment.start_worker("a", **SMALL_TABLE)
    with pytest.raises(StoreError, match="table of 2 rows with 3 ratings"):
        await deployment.start_worker("b", top=5, purchase_boundaries=[7, 14])
    assert await deployment.start_worker("c") == stored_values


async def test_conflicting_restored_table_does_not_stop_worker(deployment):
    await deployment.start_worker("old", **SMALL_TABLE)
    chunks = await deployment.export_store()
    await deployment.stop_worker("old")
    await deployment.replace_store()
    await deployment.start_worker("a", purchase_boundaries=[7, 14])
    await deployment.replace_store(chunks)
    assert await deployment.connect_worker("a") == {"purchase_boundaries": (7, 14)}
