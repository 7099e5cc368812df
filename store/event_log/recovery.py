"""Recovery from a Redis restart: no list is published until the possibly lost records are read again."""

from store.core.store import Store


async def is_new_server(store: Store) -> bool:
    """Return True if `start_recovery` has not run on `store` since Redis started."""
    return bool(await store.redis.hget(store.keys.meta, "run_id") != store.run_id)


async def has_stored_offsets(store: Store) -> bool:
    """Return True if `store` has an offset for any Kafka partition."""
    return bool(await store.redis.exists(store.keys.offsets))


async def start_recovery(store: Store, end_offsets: dict[str, int]) -> int:
    """Delay lists until each partition reaches its `end_offsets` value. Return how many have not yet."""
    arguments: list[str] = []
    for partition, end_offset in end_offsets.items():
        arguments += (partition, str(end_offset))
    return int(await store.run_script("start_recovery", store.run_id, *arguments))


async def restrict_recovery_to_topics(store: Store, topics: list[str]) -> None:
    """Stop waiting for partitions outside `topics`, which the workers no longer read."""
    for partition in await store.redis.hkeys(store.keys.catch_up):
        topic = partition.decode().rpartition(":")[0]
        if topic not in topics:
            await store.redis.hdel(store.keys.catch_up, partition)


async def record_initial_partition_counts(store: Store, partition_counts: dict[str, int]) -> dict[str, int]:
    """Store each topic's value in `partition_counts` unless it has one, and return the stored values.

    A partition with a higher index was added after `store` started to read its topic.
    """
    initial_counts = {}
    for topic, partition_count in partition_counts.items():
        field = f"initial_partitions:{topic}"
        await store.run_script("update_meta", "HSETNX", field, str(partition_count))
        initial_counts[topic] = int(await store.redis.hget(store.keys.meta, field) or partition_count)
    return initial_counts
