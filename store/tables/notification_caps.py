"""The state by which workers share the notification caps: hourly counts, and each lease's candidates."""

from collections import Counter
from itertools import batched
from typing import NamedTuple

import orjson

from recommender.policies.notification_caps import CapName, HistogramBin, HourlyCounts
from store.core.leases import MAX_FIELDS_PER_WRITE, Lease, RedisValue, WriteBatch
from store.core.store import Store

_TOTAL_FIELD = "total"
_ITEM_FIELD_PREFIX = "item:"


class CandidateSummary(NamedTuple):
    """The undecided candidates of one lease. It names no user."""

    scanned_position: int  # The histogram covers a ranking of every user at this log position or later.
    histogram: list[HistogramBin]


class SentCounts(NamedTuple):
    """The notifications that have been charged to the caps."""

    total: HourlyCounts
    by_item_id: dict[str, HourlyCounts]


async def write_summary(lease: Lease, summary: CandidateSummary) -> None:
    """Replace the summary of `lease`."""
    writes = WriteBatch(lease.store)
    writes.set(lease.store.keys.candidates, [lease.epoch], [_encode_summary(summary)])
    await lease.write(writes)


async def read_other_summaries(lease: Lease) -> tuple[int, list[CandidateSummary]]:
    """Return the version for `try_reserve`, and the summaries of the valid leases other than `lease`."""
    keys = lease.store.keys
    async with lease.store.redis.pipeline(transaction=True) as transaction:
        transaction.hget(keys.meta, "notification_version")
        transaction.hkeys(keys.leases)
        transaction.hgetall(keys.candidates)
        version, valid_epochs, values = await transaction.execute()
    summaries = []
    for epoch, value in values.items():
        if epoch in valid_epochs and int(epoch) != lease.epoch:
            scanned_position, histogram = orjson.loads(value)
            summaries.append(CandidateSummary(scanned_position, list(map(HistogramBin._make, histogram))))
    return int(version or 0), summaries


async def delete_ended_summaries(lease: Lease) -> None:
    """Delete the summaries of the leases that have ended, under `lease`."""
    store = lease.store
    # In this order, a lease that is claimed between the two reads is not taken for an ended one.
    epochs = set(await store.redis.hkeys(store.keys.candidates))
    epochs.difference_update(await store.redis.hkeys(store.keys.leases))
    writes = WriteBatch(store)
    writes.delete(store.keys.candidates, list(epochs))
    await lease.write(writes)


async def read_sent_counts(store: Store, item_ids: list[str]) -> SentCounts:
    """Return the total counts, and those of each of `item_ids`."""
    fields = [_TOTAL_FIELD, *(_ITEM_FIELD_PREFIX + item_id for item_id in item_ids)]
    values = []
    for chunk in batched(fields, MAX_FIELDS_PER_WRITE, strict=False):
        values += await store.redis.hmget(store.keys.notification_counts, chunk)
    total, *item_counts = (list(map(tuple, orjson.loads(value or b"[]"))) for value in values)
    return SentCounts(total, dict(zip(item_ids, item_counts, strict=True)))


async def try_reserve(
    lease: Lease,
    version: int,
    counts: SentCounts,
    withheld_counts: Counter[CapName],
    summary: CandidateSummary,
) -> bool:
    """Atomically store `counts` and the `summary` of `lease`, and add `withheld_counts` to the totals.

    Return False, and change nothing, if any lease has reserved since `version` was read.
    """
    fields_and_values: list[RedisValue] = [_TOTAL_FIELD, orjson.dumps(counts.total)]
    for item_id, item_counts in counts.by_item_id.items():
        fields_and_values += (_ITEM_FIELD_PREFIX + item_id, orjson.dumps(item_counts))
    reply = await lease.store.run_script(
        "reserve_notifications",
        lease.epoch,
        version,
        _encode_summary(summary),
        withheld_counts["item_cap"],
        withheld_counts["total_cap"],
        *fields_and_values,
    )
    return bool(reply)


def _encode_summary(summary: CandidateSummary) -> bytes:
    return orjson.dumps([summary.scanned_position, list(map(tuple, summary.histogram))])
