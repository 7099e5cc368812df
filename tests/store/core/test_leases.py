"""Fenced writes under a lease."""

import pytest

from store.core.leases import Lease, WriteBatch
from store.errors import FencedError


async def test_lease_is_fenced_after_losing_one_shard(store):
    old_lease = await Lease.claim(store, [1, 2])
    await Lease.claim(store, [2])
    writes = WriteBatch(store)
    writes.set(store.keys.norms, ["u"], [1])
    with pytest.raises(FencedError):
        await old_lease.write(writes, position=64)
    assert not await store.redis.exists(store.keys.norms)


async def test_write_batch_may_exceed_lua_unpack_limit(store):
    field_count = 30_000
    lease = await Lease.claim(store, [0])
    writes = WriteBatch(store)
    writes.set(store.keys.norms, range(field_count), range(field_count))
    await lease.write(writes)
    assert await store.redis.hlen(store.keys.norms) == field_count
