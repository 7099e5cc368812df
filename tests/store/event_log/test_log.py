"""Appending to the event log, reading it and trimming it."""

import asyncio

import pytest

from recommender.events import Events
from store.core.leases import Lease, WriteBatch
from store.errors import LogTrimmedError
from store.event_log.log import EventLog, LogEntry, OffsetMismatchError, PartitionProgress
from store.event_log.reader import LogReader
from tests.support.pipeline_harness import ALL_SHARDS, T0


def make_progress(partition, expected_offset, next_offset):
    return PartitionProgress(partition, expected_offset=expected_offset, next_offset=next_offset)


async def save_position(store, shards, position):
    """Claim `shards`, and record that they are checkpointed up to `position`."""
    lease = await Lease.claim(store, shards)
    await lease.write(WriteBatch(store), position)


async def test_append_rejects_mismatched_offset(log, reader, events):
    """Neither a replayed batch nor one that skips offsets changes the log or the stored offset."""
    await log.append(events, make_progress("t:0", 0, 5))
    for expected_offset in (0, 9):
        with pytest.raises(OffsetMismatchError):
            await log.append(events, make_progress("t:0", expected_offset, 12))
    assert len(await reader.read(0)) == 1
    assert await log.get_partition_offset("t:0") == (5, "")
    assert await log.get_partition_offset("t:1") == (0, "")


async def test_append_is_atomic_across_partitions(log, reader, events):
    await log.append(events, make_progress("t:0", 0, 5), make_progress("t:1", 0, 7))
    with pytest.raises(OffsetMismatchError):
        await log.append(events, make_progress("t:0", 5, 6), make_progress("t:1", 0, 7))
    assert len(await reader.read(0)) == 1
    assert await log.get_partition_offset("t:0") == (5, "")
    assert await log.get_partition_offset("t:1") == (7, "")


async def test_large_fetch_lags_but_advances_stream_time(log, reader, events):
    await log.append(Events(), PartitionProgress("items:0", has_more=True))
    await log.append(events, PartitionProgress("t:0", has_more=True))
    position, fields = (await reader.read(0))[-1]
    entry = LogEntry.from_fields(position, fields)
    assert entry.is_lagging is True
    assert entry.stream_time == T0 * 1000


async def test_trim_waits_for_all_shards_and_readers(store, log, reader, events):
    slow_reader = LogReader(store, "loader")
    await slow_reader.retain_from()
    first_position = await log.append(events, PartitionProgress())
    second_position = await log.append(events, PartitionProgress())

    async def trim_and_count_entries():
        await reader.retain_from(second_position)
        return await store.redis.xlen(store.keys.log)

    await save_position(store, ALL_SHARDS[1:], second_position)
    await slow_reader.retain_from(first_position)
    assert await trim_and_count_entries() == 2  # Shard 0 has no owner yet.
    await save_position(store, [0], second_position)
    assert await trim_and_count_entries() == 1
    await slow_reader.release(first_position)
    assert await trim_and_count_entries() == 0


async def test_read_of_trimmed_position_raises(store, log, reader, events):
    position = await log.append(events, PartitionProgress())
    await save_position(store, ALL_SHARDS, position)
    await reader.retain_from(position)
    await log.append_tick()
    with pytest.raises(LogTrimmedError):
        await reader.read(0)


async def test_append_blocks_until_full_log_is_trimmed(store, reader, events):
    log = EventLog(store, max_bytes=10)
    position = await log.append(events, PartitionProgress())
    append_task = asyncio.create_task(log.append(events, PartitionProgress()))
    await asyncio.sleep(0.15)
    assert not append_task.done()
    await save_position(store, ALL_SHARDS, position)
    await reader.retain_from(position)
    assert await append_task > position
