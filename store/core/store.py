"""Open the store, check its format version, and run its Lua scripts."""

import asyncio
import math
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files
from typing import Any

import redis.exceptions

from recommender.events import MAX_TIME
from store.core.client import RedisConnection, connect_to_redis
from store.core.keys import FORMAT_VERSION, PREVIOUS_FORMAT_VERSION, Keys
from store.errors import FencedError, NewerStoreError, StoreError, StoreLostError

STORE_REPLACED_MESSAGE = "Redis was emptied or replaced while in use."

# When out of memory, Redis rejects any other script before its first line, so none is partially applied.
_ALLOW_OOM_SCRIPTS = {
    "claim",
    "get_readers",
    "record_partition_count",
    "resend",
    "retain",
    "settings",
    "start_migration",
    "start_recovery",
    "update_meta",
    "write_migration",
}
# The scripts of read-only commands and of the migration. Any other fails until the store is migrated.
_ALLOW_UNMIGRATED_SCRIPTS = {"get_readers", "retain", "start_migration", "write_migration"}
_OOM_RETRY_INTERVAL = 0.25  # seconds
_OOM_STATE_DURATION = 2.0  # seconds for which `is_full` stays True after an out-of-memory error


class Store:
    """The keys under one prefix in Redis, and the scripts that change them. Create it with `open_store`."""

    def __init__(self, connection: RedisConnection, keys: Keys, meta: dict[bytes, bytes]) -> None:
        self.redis = connection.client
        self.keys = keys
        self.run_id = connection.run_id
        # `migrate_store` updates both. The time is in Unix milliseconds, or MAX_TIME without a migration.
        self.format_version = int(meta[b"format"])
        self.migrated_at = int(meta.get(b"migrated_at", MAX_TIME))
        self.erasure_key = meta[b"erasure_key"]  # the secret key for hashing erased users' ids
        self.log_capacity_bytes = math.inf  # `check_health` updates it.
        self._store_id = meta[b"store_id"]
        self._last_oom_time = -math.inf
        self._scripts = {name: self.redis.register_script(source) for name, source in _load_scripts().items()}

    @property
    def is_full(self) -> bool:
        """Whether Redis has no memory for the log, or has just rejected a script for lack of memory."""
        return self.log_capacity_bytes < 0 or time.monotonic() < self._last_oom_time + _OOM_STATE_DURATION

    async def run_script(self, script_name: str, *arguments: str | bytes | int) -> Any:
        """Run `lua/{script_name}.lua` and return its reply. Retry for as long as Redis is out of memory.

        The script receives the store id as ARGV[1], and `arguments` from ARGV[2].
        """
        while True:
            try:
                return await self._scripts[script_name](self.keys, (self._store_id, *arguments))
            except redis.exceptions.OutOfMemoryError:
                self._last_oom_time = time.monotonic()
                await asyncio.sleep(_OOM_RETRY_INTERVAL)
            except redis.exceptions.ResponseError as error:
                match str(error).split()[:2]:
                    case ["FENCED", _]:
                        raise FencedError from error
                    case ["REPLACED", _]:
                        raise StoreLostError(STORE_REPLACED_MESSAGE) from error
                    case ["UNMIGRATED", _]:
                        raise StoreError(
                            f"The store is not migrated to format {FORMAT_VERSION}. Start a worker."
                        ) from error
                    case ["FORMAT", stored_version]:
                        check_format_version(stored_version)
                raise


@asynccontextmanager
async def open_store(url: str, prefix: str, *, create: bool = True) -> AsyncIterator[Store]:
    """Yield the store under `prefix` at `url`. With `create`, initialize it if it does not exist.

    A writer must first call `migrate_store`. Every Redis error in the block is raised as a `StoreError`.
    """
    async with connect_to_redis(url) as connection:
        keys = Keys.from_prefix(prefix)
        meta = await _read_meta(connection.client, keys, create)
        yield Store(connection, keys, meta)


def check_format_version(version: str) -> None:
    """Raise `NewerStoreError` unless `version` is a store format that this release reads."""
    if version not in (str(FORMAT_VERSION), str(PREVIOUS_FORMAT_VERSION)):
        raise NewerStoreError(
            f"The store has format {version:.20}, and this freshrec reads {FORMAT_VERSION}. Upgrade freshrec."
        )


def generate_store_id() -> str:
    """Return a random id, by which scripts detect that the store was emptied or replaced."""
    return secrets.token_hex(8)


def _load_scripts() -> dict[str, str]:
    """Return each script's complete source by name: shebang, locals, prelude.lua and the script."""
    bodies = {
        path.name.removesuffix(".lua"): path.read_text() for path in (files("store.core") / "lua").iterdir()
    }
    declarations = (
        f"local {', '.join(Keys._fields)} = unpack(KEYS)\n"
        f"local FORMAT = '{FORMAT_VERSION}'\n"
        f"local PREVIOUS_FORMAT = '{PREVIOUS_FORMAT_VERSION}'"
    )
    prelude = bodies.pop("prelude")
    sources = {}
    for name, body in bodies.items():
        shebang = "#!lua flags=allow-oom" if name in _ALLOW_OOM_SCRIPTS else "#!lua"
        flag = f"local ALLOWS_UNMIGRATED = {'true' if name in _ALLOW_UNMIGRATED_SCRIPTS else 'false'}"
        sources[name] = f"{shebang}\n{declarations}\n{flag}\n{prelude}{body}"
    return sources


async def _read_meta(client: Any, keys: Keys, create: bool) -> dict[bytes, bytes]:
    meta: dict[bytes, bytes] = await client.hgetall(keys.meta)
    if not meta and create:
        initial_meta = {
            "format": FORMAT_VERSION,
            "store_id": generate_store_id(),
            "erasure_key": secrets.token_hex(16),
        }
        async with client.pipeline(transaction=True) as transaction:
            # With HSETNX, workers that start concurrently all get the first one's values.
            for field, value in initial_meta.items():
                transaction.hsetnx(keys.meta, field, value)
            transaction.hgetall(keys.meta)
            *_, meta = await transaction.execute()
    if not meta:
        raise StoreError(f"This Redis holds no store at {keys.meta}. Check the address and --prefix.")
    check_format_version(meta.get(b"format", b"unknown").decode(errors="replace"))
    return meta
