"""Check Redis's eviction and persistence settings, and compute the memory available to the log."""

import math
from typing import NamedTuple

from store.core.store import Store
from store.errors import StoreError

OUT_OF_MEMORY_MESSAGE = "Redis is out of memory, so ingest is paused. Raise maxmemory, or set --retention."
NO_APPEND_ONLY_MESSAGE = (
    "Redis keeps no append-only file. If it loses data, workers read the input topics again, and events "
    "that Kafka has deleted are lost. Set appendonly to yes, or export more often than the topics' retention."
)

# Ingest stops below `maxmemory`, so that the events already in the log can still be saved and trimmed.
_USABLE_MEMORY_FRACTION = 0.9
# Each byte of log is later stored again, as interactions, rows and lists.
_RESERVED_BYTES_PER_LOG_BYTE = 4


class RedisHealth(NamedTuple):
    """The memory and persistence values of Redis's INFO reply."""

    used_memory: int  # bytes that count towards `maxmemory`
    maxmemory: int  # bytes, or 0 for no limit
    eviction_policy: str
    evicted_keys: int
    append_only: bool

    @classmethod
    async def from_store(cls, store: Store) -> RedisHealth:
        """Query the Redis server of `store`."""
        info = await store.redis.info("memory", "persistence", "stats")
        return cls(
            used_memory=info["used_memory"] - info.get("mem_not_counted_for_evict", 0),
            maxmemory=info.get("maxmemory", 0),
            eviction_policy=info.get("maxmemory_policy", "noeviction"),
            evicted_keys=info.get("evicted_keys", 0),
            append_only=bool(info.get("aof_enabled")),
        )

    @property
    def log_capacity_bytes(self) -> float:
        """The largest log that free memory allows: infinite without `maxmemory`, negative if it is full."""
        if not self.maxmemory:
            return math.inf
        free_bytes = _USABLE_MEMORY_FRACTION * self.maxmemory - self.used_memory
        return free_bytes / _RESERVED_BYTES_PER_LOG_BYTE

    @property
    def eviction_problem(self) -> str | None:
        """An error message if the eviction policy can delete the store's keys, else None."""
        # The `volatile-` policies are safe, because no key of the store expires.
        if not self.eviction_policy.startswith("allkeys"):
            return None
        problem = f"Redis is set to evict keys ({self.eviction_policy}). Set maxmemory-policy to noeviction."
        if self.evicted_keys:
            problem += f" It has evicted {self.evicted_keys:,}, so restore an export or empty the store."
        return problem


async def check_health(store: Store) -> RedisHealth:
    """Update `store.log_capacity_bytes` and return the health. Raise `StoreError` if Redis may evict keys."""
    health = await RedisHealth.from_store(store)
    if health.eviction_problem:
        raise StoreError(health.eviction_problem)
    store.log_capacity_bytes = health.log_capacity_bytes
    return health
