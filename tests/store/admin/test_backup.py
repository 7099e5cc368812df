"""Exporting a store and restoring it, through the functions and through the commands."""

import asyncio
import gzip
import json
import signal
import subprocess
from pathlib import Path

import pytest
import redis

from store.admin.export import EXPORTED_KEYS, export_chunks
from store.admin.restore import restore_store
from store.core.keys import Keys
from store.errors import StoreLostError
from tests.support.commands import (
    COMMAND,
    PURCHASES_HEADER,
    parse_json_lines,
    run_freshrec,
    wait_until,
    wait_until_true,
    write_csv,
)
from tests.support.generated_shops import generate_clustered_purchases
from tests.support.pipeline_harness import (
    DAY,
    T0,
    PipelineHarness,
    drop_list,
    make_erasure,
    make_launch,
    make_purchase,
)


def read_store(url, prefix):
    """Return each exported key's value (None if empty), and assert that no restore left temporary keys."""
    keys = Keys.from_prefix(prefix)
    with redis.from_url(url) as client:
        readers_by_type = {
            b"hash": client.hgetall,
            b"string": client.get,
            b"list": lambda key: client.lrange(key, 0, -1),
            b"stream": client.xrange,
            b"none": lambda _: None,
        }
        contents = {}
        for name in [*EXPORTED_KEYS, "item_numbers"]:
            key = getattr(keys, name)
            read_value = readers_by_type[client.type(key)]
            contents[name] = read_value(key) or None
        assert not client.keys(f"{{{prefix}}}:restoring*")
    return contents


def get_store_flags(harness):
    return "--redis", harness.url, "--prefix", harness.prefix


@pytest.fixture
async def source(harness):
    """A stopped harness whose store has interactions, items, an erasure, weights, lists and an offset."""
    rows = generate_clustered_purchases(baskets=300)
    await harness.start(ranker="blend")
    await harness.send(make_launch("t1-1", T0) | {"title": "Tasse à thé"}, kind="items")
    await harness.send(*(make_purchase(user_id, item_id, at=time) for user_id, item_id, time in rows))
    await harness.send(make_purchase("erased", "t1-1"), make_erasure("erased", T0))
    await harness.store.redis.hset(harness.store.keys.offsets, "topic:0", 7)
    await harness.stop()
    return harness


@pytest.mark.parametrize("file_name", ["backup.jsonl", "backup.jsonl.gz", "-"])
def test_round_trip_preserves_store(source, file_name):
    copy_prefix = f"{source.prefix}-copy"
    export_output = run_freshrec("export", file_name, *get_store_flags(source)).stdout
    run_freshrec("restore", file_name, "--redis", source.url, "--prefix", copy_prefix, input=export_output)

    original = read_store(source.url, source.prefix)
    restored = read_store(source.url, copy_prefix)
    original_meta = original.pop("meta")
    restored_meta = restored.pop("meta")
    assert original_meta.pop(b"store_id") != restored_meta.pop(b"store_id")
    assert restored_meta == original_meta | {b"trimmed": restored_meta[b"trimmed"], b"settings_stamp": b"0"}
    assert restored == original
    assert all(original[name] for name in ("facts", "erased", "offsets", "weights", "items", "lists"))
    if file_name != "-":
        assert Path(file_name).stat().st_mode & 0o077 == 0


async def test_export_under_load_includes_concurrent_events(harness):
    await harness.start()
    await harness.send(make_purchase("erased", "x"), *(make_purchase(f"u{user}", "x") for user in range(50)))
    chunks = []
    batch_count = 0
    async for chunk in export_chunks(harness.store):
        chunks.append(chunk)
        # The export's end position is fixed when it reads the meta key.
        if not any(exported.key == "meta" for exported in chunks):
            batch_count += 1
            new_id = f"new{batch_count}"
            await harness.send(
                make_purchase("u0", new_id), make_purchase(new_id, new_id), make_erasure("erased", T0)
            )
            await harness.trim_log()

    restored = PipelineHarness(harness.url, f"{harness.prefix}-copy")
    await restore_store(restored.url, restored.prefix, chunks, replace=False)
    await restored.start()
    await restored.send(make_purchase("erased", "late", at=T0 - DAY))
    assert batch_count > 3
    for user_id in ["erased", "u0", "u49", f"new{batch_count}"]:
        assert drop_list(await restored.inspect_user(user_id)) == drop_list(
            await harness.inspect_user(user_id)
        )
    await restored.stop()


async def test_restore_with_replace_fences_running_pipeline(harness):
    await harness.start()
    await harness.send(make_purchase("A", "x"))
    chunks = [chunk async for chunk in export_chunks(harness.store)]
    await harness.send(make_purchase("B", "x"))
    await restore_store(harness.url, harness.prefix, chunks, replace=True)
    with pytest.raises(StoreLostError):
        await asyncio.wait_for(harness.ingest(make_purchase("C", "x")), 10)
    assert await harness.store.redis.hkeys(harness.store.keys.facts) == [b"A"]


def test_rejected_restore_leaves_store_unchanged(source):
    """A corrupt export or a prefix in use is rejected. A byte order mark, CRLF and blank lines are not."""
    flags = get_store_flags(source)
    lines = run_freshrec("export", *flags).stdout.splitlines(keepends=True)
    contents_before = read_store(source.url, source.prefix)
    first_chunk = json.loads(lines[1])
    edited_line = json.dumps(first_chunk | {"values": first_chunk["values"][1:]}) + "\n"
    corrupt_exports = [
        (lines[:-1], "cut short"),
        ([lines[0], lines[1][:50]], "line 2 is wrong"),
        ([lines[0], *lines[2:]], "has changed"),
        (lines * 2, "has changed since"),
        ([lines[0], edited_line, *lines[2:]], "has changed since it"),
        (lines[1:], "lacks the header"),
        (["user_id,item_id\n"], "line 1 is wrong"),
        (['{"freshrec_export": 3}\n', *lines[1:]], "format 3"),
    ]
    path = Path("bad")
    for corrupt_lines, expected_error in corrupt_exports:
        path.write_text("".join(corrupt_lines))
        assert expected_error in run_freshrec("restore", path, "--replace", *flags, status=1).stderr
    path.write_bytes(gzip.compress("".join(lines).encode()))
    assert ".gz" in run_freshrec("restore", path, "--replace", *flags, status=1).stderr
    assert "--replace" in run_freshrec("restore", *flags, input="".join(lines), status=1).stderr
    assert read_store(source.url, source.prefix) == contents_before

    run_freshrec("restore", "--replace", *flags, input="\ufeff" + "\r\n".join(lines))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
async def test_interrupted_restore_leaves_no_temporary_keys(source, signal_number, monkeypatch):
    """After SIGTERM the command deletes them itself. After SIGKILL a running pipeline does."""
    flags = get_store_flags(source)
    lines = run_freshrec("export", *flags).stdout.splitlines(keepends=True)
    command = [*COMMAND, "restore", "--replace", *flags]
    with (
        redis.from_url(source.url) as client,
        subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process,
    ):
        print("".join(lines[:-1]), file=process.stdin, flush=True)
        wait_until_true(lambda: client.keys(f"{{{source.prefix}}}:restoring:*:meta"))
        process.send_signal(signal_number)
        process.wait(30)
    if signal_number == signal.SIGKILL:
        monkeypatch.setattr("store.admin.restore._ABANDONED_RESTORE_TIMEOUT", -1)
        await source.start()
        await asyncio.to_thread(wait_until, lambda: read_store(source.url, source.prefix))
    assert read_store(source.url, source.prefix)["facts"]


def test_export_moves_data_directory():
    first_file = write_csv(Path("p.csv"), PURCHASES_HEADER, [("A", "x", T0), ("B", "x", T0)])
    second_file = write_csv(Path("q.csv"), PURCHASES_HEADER, [("B", "y", T0)])
    run_freshrec("run", first_file, "--data-dir", "one")
    run_freshrec("export", "backup.gz", "--data-dir", "one")
    run_freshrec("restore", "backup.gz", "--data-dir", "two")

    messages = parse_json_lines(run_freshrec("run", second_file, "--data-dir", "two").stdout)
    assert [(message["user_id"], message["added"]) for message in messages] == [("A", ["y"])]
    status = json.loads(run_freshrec("status", "--json", "--data-dir", "two").stdout)
    assert status["sizes"]["users"] == 2
    assert status["records"]["accepted"] == 3
    assert status["problems"] == []
