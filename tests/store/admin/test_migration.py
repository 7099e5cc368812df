"""The migration from store format 1: its result, interruptions, concurrency and exports."""

import asyncio
import itertools
import json
import random
import signal
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import msgspec
import pytest
from redis.asyncio.connection import AbstractConnection

from store.admin.export import export_chunks
from store.admin.migration import migrate_store
from store.admin.restore import restore_store
from store.admin.status import read_status
from store.core.leases import SHARD_COUNT, compute_shard
from store.core.store import open_store
from store.errors import NewerStoreError, StoreError
from store.event_log.log import EventLog
from store.tables.encoding import decode_interactions
from store.tables.interactions import compute_erasure_hash
from streams.messages.timestamps import get_wall_time_ms
from tests.store.admin.test_backup import read_store
from tests.support.commands import run_freshrec
from tests.support.pipeline_harness import T0, make_purchase

PAST = T0 * 1000
FUTURE = get_wall_time_ms() + 9 * 3_600_000
LIST_VERSION = FUTURE  # above the migration's time, which is a lower bound of tombstones' versions
ITEM_IDS = ["a", "b", "c", "d", "e"]

# Kills itself before the migration's third write.
SIGKILL_SCRIPT = """
import asyncio, itertools, os, signal, sys
from store.admin import migration
from store.core.store import open_store

async def run_migration():
    async with open_store(*sys.argv[1:]) as store:
        run_script = store.run_script
        call_numbers = itertools.count()

        async def run_script_or_kill(*arguments):
            if next(call_numbers) == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            return await run_script(*arguments)

        store.run_script = run_script_or_kill
        await migration.migrate_store(store)

migration._IDS_PER_WRITE = 2
asyncio.run(run_migration())
"""


class KilledError(Exception):
    """The simulated end of a process."""


async def write_user(store, user_id, purchases, *, history=None):
    """Store `purchases`, which maps item ids to milliseconds, with derived values as release 0.1.0 does."""
    records = [struct.pack("<IqB", ITEM_IDS.index(item_id), time, 0) for item_id, time in purchases.items()]
    await store.redis.hset(store.keys.facts, user_id, b"".join(records))
    await store.redis.hset(store.keys.rows, user_id, struct.pack("<II", 0, 1000))
    await store.redis.hset(store.keys.norms, user_id, "1.0")
    await store.redis.hset(store.keys.neighbours, user_id, '[["Ann@X.com"],[0.5]]')
    await write_list(store, user_id)
    if history:
        await store.redis.hset(store.keys.notified, user_id, json.dumps(history))


async def write_list(store, user_id):
    message = {"user_id": user_id, "version": LIST_VERSION, "as_of": "2023-11-14T22:13:20Z"}
    message |= {"added": [], "items": [], "ranker": "paper", "schema_version": 1}
    await store.redis.hset(store.keys.lists, user_id, json.dumps(message))


async def append_entry(store, *, purchases=(), erasures=(), item_changes=()):
    """Append a log entry of format 1, and return its position. A purchase is (user id, item id, time)."""
    lines = [
        struct.pack("<IIqB", user, ITEM_IDS.index(item_id), time, 0)
        for user, (_, item_id, time) in enumerate(purchases)
    ]
    user_ids = [user_id for user_id, _, _ in purchases]
    events = msgspec.msgpack.encode([user_ids, ITEM_IDS, b"".join(lines), erasures, item_changes])
    head = await store.redis.hincrby(store.keys.meta, "head", 100)
    fields = dict.fromkeys(["behind", "recovering", "horizon", "settings_at"], 0)
    fields |= dict.fromkeys(["clock", "time", "sent_at"], PAST + 100)
    await store.redis.xadd(
        store.keys.log, fields | {"previous": head - 100, "events": events, "weights": ""}, f"{head}-0"
    )
    return head


async def create_format_1_store(url, prefix):
    """Create a store of format 1 with a user or item for each case, as two running workers leave it."""
    async with open_store(url, prefix) as store:
        keys = store.keys
        client = store.redis
        meta = {"format": 1, "erasure_key": "key", "clock": PAST + 100, "newest_purchase": PAST + 100}
        await client.hset(keys.meta, mapping=meta)
        store.erasure_key = b"key"
        await client.rpush(keys.item_ids, *ITEM_IDS)
        await client.hset(keys.item_numbers, mapping=dict(zip(ITEM_IDS, itertools.count(), strict=False)))

        await write_user(store, "Plain", {"a": PAST, "b": PAST, "e": PAST})
        await write_user(store, "ann@x.com", {"a": PAST}, history=[["d", 2]])
        await write_user(store, "Ann@X.com", {"a": PAST, "b": PAST}, history=[["e", 1]])
        await write_user(store, "ANN@X.COM", {"c": PAST}, history=[["c", 3]])
        await client.hset(keys.outbox, "Ann@X.com", "{}")
        await write_user(store, "Émile@x.com", {"a": PAST})
        await write_user(store, "Partly@x.com", {"b": PAST + 2})
        await write_user(store, "partly@x.com", {"a": PAST, "c": PAST + 2})
        await write_user(store, "Erased@x.com", {"a": PAST}, history=[["d", 2]])
        await write_user(store, "pending@x.com", {"a": PAST})
        await client.hset(keys.pending, "Pending@x.com", 7)
        for user_id in ("Partly@x.com", "erased@x.com", "Pending@x.com"):
            await client.hset(keys.erased, compute_erasure_hash(store, user_id), PAST + 1)
        await write_list(store, "Listed@x.com")
        await write_user(store, "future", {"a": PAST, "b": FUTURE})
        await write_user(store, "Upper@x.com", {"a": PAST})
        await write_user(store, "lower@x.com", {"a": PAST})
        for item_id in "de":
            await client.hset(keys.items, item_id, json.dumps({"title": [FUTURE, "A"], "url": [PAST, "u"]}))

        # The worker of the old spellings' shards has saved none of this entry, and the other one all of it.
        head = await append_entry(
            store,
            purchases=[("Unsaved@x.com", "a", PAST), ("future-in-log", "a", FUTURE), ("future", "b", FUTURE)],
            erasures=[("upper@x.com", PAST), ("Lower@x.com", PAST)],
            item_changes=[("e", FUTURE - 1, {"title": "B"}), ("d", FUTURE, {"title": "A"})],
        )
        await client.hset(keys.owners, mapping=dict.fromkeys(range(SHARD_COUNT), 1))
        await client.hset(keys.owners, compute_shard("Unsaved@x.com"), 2)
        await client.hset(keys.positions, mapping={1: head, 2: 0})
        await client.hset(keys.leases, mapping={1: "old/1", 2: "old/2"})


async def run_migration(url, prefix):
    async with open_store(url, prefix) as store:
        await migrate_store(store)


def read_migrated_store(url, prefix):
    """Return the content of a store whose migration is finished, with the migration's time factored out."""
    contents = read_store(url, prefix)
    meta = contents.pop("meta")
    assert meta[b"format"] == b"2"
    assert b"migration_step" not in meta
    migrated_at = int(meta[b"migrated_at"])
    for user_id, value in contents["facts"].items():
        lines = decode_interactions([value])
        assert (lines["time"] - lines["lead_ms"] <= migrated_at).all()
        contents["facts"][user_id] = lines[["item", "time", "event_type"]].tolist()
    for user_id, version in contents["pending"].items():
        contents["pending"][user_id] = "migrated_at" if int(version) == migrated_at else int(version)
    for item_id, entry in contents["items"].items():
        fields = json.loads(entry)
        assert all(time <= migrated_at for time, *_ in fields.values())
        contents["items"][item_id] = {
            name: (time + sum(sequence), value) for name, (time, value, *sequence) in fields.items()
        }
    return contents | {"erasures": int(meta[b"erasures"]) > 0}


@pytest.fixture(autouse=True)
def _use_small_writes(monkeypatch):
    monkeypatch.setattr("store.admin.migration._IDS_PER_WRITE", 2)


@pytest.fixture
async def old_store(redis_url, prefix):
    await create_format_1_store(redis_url, prefix)
    async with open_store(redis_url, prefix) as store:
        yield store


@pytest.fixture
async def expected(redis_url, prefix):
    """The result of an uninterrupted migration."""
    await create_format_1_store(redis_url, f"{prefix}-expected")
    await run_migration(redis_url, f"{prefix}-expected")
    return read_migrated_store(redis_url, f"{prefix}-expected")


async def run_until_killed(url, prefix, call_count):
    """Run the migration for at most `call_count` Redis calls, and return whether it was killed."""
    send_command = AbstractConnection.send_packed_command
    call_numbers = itertools.count()

    async def send_or_kill(*arguments, **options):
        if next(call_numbers) >= call_count:
            raise KilledError
        await send_command(*arguments, **options)

    async with open_store(url, prefix) as store:
        with pytest.MonkeyPatch.context() as monkeypatch, suppress(KilledError):
            monkeypatch.setattr(AbstractConnection, "send_packed_command", send_or_kill)
            await migrate_store(store)
            return False
    return True


async def test_case_variants_are_merged(old_store, expected):
    assert expected["facts"] == {
        b"Plain": [(0, PAST, 0), (1, PAST, 0), (4, PAST, 0)],
        b"ann@x.com": [(0, PAST, 0), (1, PAST, 0), (2, PAST, 0)],
        "émile@x.com".encode(): [(0, PAST, 0)],
        b"partly@x.com": [(1, PAST + 2, 0), (2, PAST + 2, 0)],
        b"future": [(0, PAST, 0), (1, FUTURE, 0)],
        b"upper@x.com": [(0, PAST, 0)],
        b"lower@x.com": [(0, PAST, 0)],
    }
    assert expected["notified"] == {b"ann@x.com": b'[["e",1],["d",2],["c",3]]'}
    assert expected["erased"] == {
        compute_erasure_hash(old_store, f"{name}@x.com"): b"%d" % (PAST + 1)
        for name in ("partly", "erased", "pending")
    }
    assert expected["erasures"]
    listed_ids = ["Ann@X.com", "ANN@X.COM", "pending@x.com"]
    listed_ids += [f"{name}@x.com" for name in ("Émile", "Partly", "Erased", "Listed", "Upper")]
    unlisted_ids = [f"{name}@x.com" for name in ("erased", "Pending", "Unsaved", "Lower")]
    versions = dict.fromkeys(listed_ids, LIST_VERSION + 1) | dict.fromkeys(unlisted_ids, "migrated_at")
    assert expected["pending"] == {user_id.encode(): version for user_id, version in versions.items()}
    for name in ("rows", "norms", "lists"):
        assert expected[name].keys() <= expected["facts"].keys()
    assert expected["neighbours"] is None
    assert expected["outbox"] is None


async def test_pipeline_saves_migrated_users(old_store, harness):
    await migrate_store(old_store)
    assert not await old_store.redis.exists(old_store.keys.leases)
    # This lease covers only shards whose previous owner had saved the whole log.
    await harness.start(shards=[compute_shard("unsaved@x.com")])
    await harness.wait_until_idle()
    assert (await harness.get_ratings("unsaved@x.com")).keys() == {"a"}

    await harness.start()
    await harness.send(make_purchase("Erased@x.com", "b"))
    assert (await harness.get_ratings("ann@x.com")).keys() == {"a", "b", "c"}
    assert harness.get_list("ann@x.com")[0] == "e"
    assert harness.get_latest_message("Ann@X.com") == {"user_id": "Ann@X.com", "version": LIST_VERSION + 1}
    contents = read_store(harness.url, harness.prefix)
    user_ids = {"Plain", "future", "future-in-log"}
    user_ids |= {f"{name}@x.com" for name in ("ann", "émile", "partly", "unsaved")}
    for name in ("facts", "rows", "norms", "lists", "neighbours"):
        assert set(map(bytes.decode, contents[name])) == user_ids, name
    assert all(set(json.loads(value)[0]) <= user_ids for value in contents["neighbours"].values())
    assert contents["pending"] is None


async def test_undated_events_override_future_times(old_store, harness):
    await migrate_store(old_store)
    await harness.start()
    await harness.send({"item_id": "d", "title": "0"}, kind="items")
    await harness.send(*({"type": "erase", "user_id": user_id} for user_id in ("future", "future-in-log")))
    catalogue = harness.pipeline.replica.index.catalogue
    assert catalogue.get_value("d", "title") == "0"
    assert catalogue.get_value("e", "title") == "A"  # The clamped changes keep their order.
    assert await harness.inspect_user("future") is None
    assert await harness.inspect_user("future-in-log") is None


async def test_kill_after_each_call(redis_url, prefix, expected):
    for call_count in itertools.count():
        await create_format_1_store(redis_url, f"{prefix}-{call_count}")
        if not await run_until_killed(redis_url, f"{prefix}-{call_count}", call_count):
            break
        await run_migration(redis_url, f"{prefix}-{call_count}")
        assert read_migrated_store(redis_url, f"{prefix}-{call_count}") == expected, call_count
    assert call_count > 20


@pytest.mark.parametrize("seed", range(5))
async def test_repeated_random_kills(old_store, redis_url, prefix, expected, seed):
    generator = random.Random(seed)
    for max_call_count in itertools.count(2):
        if not await run_until_killed(redis_url, prefix, generator.randrange(max_call_count)):
            break
    assert max_call_count > 5
    assert read_migrated_store(redis_url, prefix) == expected


async def test_resume_after_sigkill(old_store, redis_url, prefix, expected, pytestconfig):
    command = [sys.executable, "-c", SIGKILL_SCRIPT, redis_url, prefix]
    process = await asyncio.to_thread(subprocess.run, command, cwd=pytestconfig.rootpath, timeout=120)
    assert process.returncode == -signal.SIGKILL
    assert await old_store.redis.hmget(old_store.keys.meta, "format", "migration_step") == [b"2", b"2"]
    with pytest.raises(StoreError, match="not migrated"):
        await EventLog(old_store).append_tick()
    await run_migration(redis_url, prefix)
    assert read_migrated_store(redis_url, prefix) == expected


async def test_concurrent_migrations(old_store, redis_url, prefix, expected):
    await asyncio.gather(run_migration(redis_url, prefix), run_migration(redis_url, prefix))
    assert read_migrated_store(redis_url, prefix) == expected


async def test_stalled_migration_cannot_write(old_store, harness, monkeypatch):
    """Before its first write, another process finishes the migration, and a worker changes the user."""
    run_script = old_store.run_script

    async def run_script_late(script_name, *arguments):
        if script_name == "write_migration":
            await run_migration(harness.url, harness.prefix)
            await harness.start()
            await harness.send({"type": "erase", "user_id": "ann@x.com"})
        return await run_script(script_name, *arguments)

    monkeypatch.setattr(old_store, "run_script", run_script_late)
    await migrate_store(old_store)
    assert not await old_store.redis.hexists(old_store.keys.facts, "ann@x.com")


@pytest.mark.parametrize("call_count", [0, 2, 12, 18])
async def test_export_of_unfinished_migration(old_store, redis_url, prefix, expected, call_count):
    assert await run_until_killed(redis_url, prefix, call_count)
    async with open_store(redis_url, prefix, create=False) as store:
        chunks = [chunk async for chunk in export_chunks(store)]
    await restore_store(redis_url, f"{prefix}-copy", chunks, replace=False)
    assert read_migrated_store(redis_url, f"{prefix}-copy") == expected


@pytest.mark.parametrize("call_count", [0, 12])
async def test_export_fails_during_migration(old_store, redis_url, prefix, call_count):
    await run_until_killed(redis_url, prefix, call_count)
    async with open_store(redis_url, prefix, create=False) as store:
        chunks = export_chunks(store)
        await anext(chunks)
        await run_migration(redis_url, prefix)
        with pytest.raises(StoreError, match="Run the export again"):
            [chunk async for chunk in chunks]


async def test_read_only_commands_keep_format_1(old_store, redis_url, prefix):
    contents = read_store(redis_url, prefix)
    flags = ("--redis", redis_url, "--prefix", prefix)
    assert (await read_status(old_store)).sizes["users"] == len(contents["facts"])
    assert "Ratings" in run_freshrec("inspect", "Émile@x.com", *flags).stdout
    assert "No worker" in run_freshrec("health", *flags, status=1).stderr
    run_freshrec("export", Path("backup.jsonl"), *flags)
    assert Path("backup.jsonl").read_text().startswith('{"freshrec_export":1}')
    assert read_store(redis_url, prefix) == contents
    assert await old_store.redis.hlen(old_store.keys.leases) == 2


async def test_store_without_emails_keeps_values(store, redis_url, prefix, caplog):
    await store.redis.hset(store.keys.meta, "format", 1)
    await write_user(store, "Plain", {"b": PAST, "a": PAST})
    contents = read_store(redis_url, prefix)
    with caplog.at_level("INFO", "store.admin.migration"):
        await migrate_store(store)
        await migrate_store(store)
    assert [record.args["event"] for record in caplog.records] == ["migrating", "migrated"]
    assert read_store(redis_url, prefix) | {"meta": None} == contents | {"meta": None}


async def test_newer_format_is_not_migrated(old_store):
    await old_store.redis.hset(old_store.keys.meta, "format", 3)
    with pytest.raises(NewerStoreError, match="format 3"):
        await migrate_store(old_store)
