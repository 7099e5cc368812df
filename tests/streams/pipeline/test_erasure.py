"""Deletion of a user's data by an erasure or by the retention limit."""

import asyncio
import random
import zlib
from functools import partial
from pathlib import Path

import pytest

from store.admin.aof_rewrite import get_erasure_count_to_scrub, scrub_erased_data
from store.errors import StoreLostError
from tests.support.commands import run_freshrec, write_csv
from tests.support.pipeline_harness import (
    ALL_SHARDS,
    DAY,
    T0,
    PipelineHarness,
    make_erasure,
    make_purchase,
    make_refund,
    poll_until,
)
from tools.redis import create_redis_server

ERASED_ID = "secret-customer-7f3a"
OTHER_USER_IDS = [f"u{user}" for user in range(20)]
OTHER_PURCHASES = [make_purchase(user_id, "x", user_id) for user_id in OTHER_USER_IDS]


def find_files_containing(directory, text):
    """Return the names of the files under `directory` that contain `text`.

    A rewrite of the append-only file renames and deletes files. A renamed file must not escape the search,
    so the scan is repeated until the set of files is the same before and after it.
    """
    while True:
        paths = set(directory.rglob("*"))
        try:
            names = [path.name for path in paths if path.is_file() and text.encode() in path.read_bytes()]
        except FileNotFoundError:
            continue
        if paths == set(directory.rglob("*")):
            return names


async def wait_until_files_scrubbed(directory):
    await poll_until(lambda: not find_files_containing(directory, ERASED_ID), interval=0.05)


def is_id_deleted(index):
    return ERASED_ID not in index.users.ids


async def test_erasure_removes_id_from_files_and_replicas(tmp_path, ranker):
    with create_redis_server(tmp_path, None, "--rdbcompression", "no") as url:
        harness = PipelineHarness(url, "p")
        other = PipelineHarness(url, "p")
        await harness.start(ranker=ranker, shards=ALL_SHARDS[0::2], scrub_period=1)
        await other.start(ranker=ranker, shards=ALL_SHARDS[1::2], scrub_period=1)
        await harness.send(make_purchase(ERASED_ID, "x", "y"), *OTHER_PURCHASES)
        await other.wait_until_idle()
        assert ERASED_ID in repr([await harness.inspect_user(user_id) for user_id in OTHER_USER_IDS])
        assert find_files_containing(tmp_path, ERASED_ID)

        await harness.send(make_erasure(ERASED_ID, T0 + 60))
        await wait_until_files_scrubbed(tmp_path)
        replicas = (harness.pipeline.replica, other.pipeline.replica)
        for replica in replicas:
            await poll_until(partial(is_id_deleted, replica.index))
            assert ERASED_ID.encode() not in replica.index.users.id_strings.text.tobytes()
            assert zlib.crc32(ERASED_ID.encode()) not in replica.index.users.hashes
        if ranker == "paper":
            for replica in replicas:
                async with replica.guarded_ranker.lock() as locked:
                    sort_keys = locked.ranker._user_sort_keys
                sort_key_bytes = sort_keys.keys.byteswap().tobytes() + sort_keys.prefix.tobytes()
                assert ERASED_ID[1:8].encode() not in sort_key_bytes
        await harness.store.redis.save()
        assert find_files_containing(tmp_path, ERASED_ID) == []

        # A purchase dated before the erasure is dropped and scrubbed too. A later one is kept.
        await harness.send(make_purchase(ERASED_ID, "late", at=T0 + 30))
        await other.wait_until_idle()
        assert await harness.inspect_user(ERASED_ID) is None
        await wait_until_files_scrubbed(tmp_path)
        await harness.send(make_purchase(ERASED_ID, "new", at=T0 + 90))
        await other.wait_until_idle()
        assert list(await harness.get_ratings(ERASED_ID)) == ["new"]
        await asyncio.gather(harness.stop(), other.stop())


async def test_erasure_publishes_tombstone_and_survives_restart(harness):
    await harness.start()
    await harness.send(make_purchase(ERASED_ID, "x", "y"), make_purchase("B", "x"))
    last_list = harness.get_latest_message(ERASED_ID)
    await harness.send(make_erasure(ERASED_ID, T0 + 60))
    tombstone = harness.get_latest_message(ERASED_ID)
    assert tombstone.keys() == {"user_id", "version"}
    assert tombstone["version"] > last_list["version"]
    assert harness.get_list("B") == []
    assert (await harness.inspect_user("B"))["neighbours"] == []
    await harness.trim_log()
    for key in harness.store.keys:
        if await harness.store.redis.type(key) == b"hash":
            assert ERASED_ID not in repr(await harness.store.redis.hgetall(key))

    await harness.start()
    await harness.send(make_purchase(ERASED_ID, "late", at=T0 + 30))
    assert await harness.inspect_user(ERASED_ID) is None
    await harness.send(make_purchase(ERASED_ID, "new", at=T0 + 90))
    assert list(await harness.get_ratings(ERASED_ID)) == ["new"]


async def test_erasure_clears_stored_neighbours_during_recovery(harness):
    """No list is refreshed while Redis recovers, so the erasure cannot rely on a refresh."""
    await harness.start()
    await harness.send(make_purchase(ERASED_ID, "x"), *OTHER_PURCHASES)
    await harness.trim_log()
    await harness.start(shards=[])
    redis = harness.store.redis
    keys = harness.store.keys
    await redis.hset(keys.catch_up, "topic:0", 99)  # This puts the store into recovery.
    await harness.ingest(make_erasure(ERASED_ID, T0))
    position = await harness.pipeline.log.append_tick()
    published_count = len(harness.published)

    await harness.pipeline.shard_manager.assign_shards(ALL_SHARDS)
    await poll_until(lambda: harness.pipeline.replica.reader.trimmed_position >= position)
    assert ERASED_ID not in repr(await redis.hgetall(keys.neighbours))
    assert len(harness.published) == published_count, "nothing is published while Redis recovers"

    await redis.delete(keys.catch_up)
    await harness.wait_until_idle()
    assert "items" not in harness.get_latest_message(ERASED_ID)


async def test_retention_expiry_requests_no_scrub(harness):
    """Only an erasure requests one. A scrub that ends after the store was emptied writes nothing."""
    await harness.start(retention=10)
    await harness.send(make_purchase("A", "x"), make_erasure("A", T0), make_purchase("B", "x"))
    await harness.pipeline.maintenance.purge_erased_data()
    await harness.send(make_purchase("A", "y", at=T0 + 20 * DAY))
    assert await harness.inspect_user("B") is None
    assert await get_erasure_count_to_scrub(harness.store, 0) == 0

    await harness.store.redis.delete(*harness.store.keys)
    with pytest.raises(StoreLostError):
        await scrub_erased_data(harness.store, 1)
    assert not await harness.store.redis.exists(harness.store.keys.meta)


def test_run_scrubs_data_directory():
    header = "user_id,item_id,timestamp,type"
    data_directory = Path("state")
    purchases_file = write_csv(Path("p.csv"), header, [(ERASED_ID, "x", T0, ""), ("B", "x", T0, "")])
    run_freshrec("run", purchases_file, "--data-dir", data_directory)
    assert find_files_containing(data_directory, ERASED_ID)

    erasure_file = write_csv(Path("e.csv"), header, [(ERASED_ID, "", T0, "erase")])
    run_freshrec("run", erasure_file, "--data-dir", data_directory)
    assert find_files_containing(data_directory, ERASED_ID) == []


@pytest.mark.parametrize("seed", range(4))
async def test_refunds_erasures_and_availability_commute(harness, seed):
    """The final state is the same for any order of the events, with restarts between them."""
    events = [
        ("purchases", make_purchase("A", "x", "y", at=T0 - 40 * DAY)),
        ("purchases", make_purchase("A", "x")),
        ("purchases", make_refund("A", "x", T0 + 1)),
        ("purchases", make_purchase("B", "x", "early", at=T0 - 1)),
        ("purchases", make_erasure("B", T0 - 1)),
        ("purchases", make_purchase("B", "y", "z", "sold-out")),
        ("purchases", make_purchase("C", "x")),
        ("purchases", make_erasure("C", T0)),
        ("items", {"item_id": "sold-out", "available": True, "timestamp": T0}),
        ("items", {"item_id": "sold-out", "available": False, "timestamp": T0 + 1}),
    ]
    rng = random.Random(seed)
    await harness.start()
    for kind, event in rng.sample(events, len(events)):
        await harness.send(event, kind=kind)
        if rng.random() < 0.3:
            await harness.trim_log()
            await harness.start()
    await harness.wait_until_idle()

    assert await harness.get_ratings("A") == {"x": 2.0, "y": 2.0}
    assert await harness.get_ratings("B") == {"y": 3.0, "z": 3.3, "sold-out": 3.3}
    assert harness.get_list("A") == ["z"]
    assert harness.get_list("B") == ["x"]
    assert await harness.inspect_user("C") is None
    assert "items" not in harness.get_latest_message("C")


async def test_retention_deletes_older_interactions(harness, ranker):
    """By default nothing is deleted. Expiry stores no erasure marker."""
    await harness.start(ranker=ranker)
    await harness.send(
        make_purchase("old", "x", at=T0 - 3000 * DAY),
        make_purchase("A", "x", at=T0 - 101 * DAY),
        make_purchase("A", "y"),
    )
    assert await harness.inspect_user("old")

    await harness.start(ranker=ranker, retention=100)
    await harness.wait_until_idle()
    assert await harness.inspect_user("old") is None
    assert list(await harness.get_ratings("A")) == ["y"]
    assert "items" not in harness.get_latest_message("old")

    await harness.send(
        make_purchase("late", "x", at=T0 - 200 * DAY), make_purchase("B", "z", at=T0 + 101 * DAY)
    )
    assert await harness.store.redis.hkeys(harness.store.keys.facts) == [b"B"]
    assert not await harness.store.redis.exists(harness.store.keys.erased)
