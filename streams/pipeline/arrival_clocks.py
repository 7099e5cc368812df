"""The arrival clock of each input partition, kept in step with the offsets in Redis."""

from collections import defaultdict
from copy import copy

import orjson

from store.event_log.log import EventLog
from streams.messages.record_batch import RecordBatch, RecordKind
from streams.serialization.arrival_clock import ArrivalClock


class ArrivalClocks:
    """Caches the clocks that `log` stores. Input without offsets has one clock for each record kind."""

    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._clocks_by_partition: dict[str, ArrivalClock] = {}
        self._clocks_by_kind: dict[RecordKind, ArrivalClock] = defaultdict(ArrivalClock)

    async def get_clock(self, partition: str, batch: RecordBatch) -> ArrivalClock:
        """Return the clock with which to parse `batch`. Pass it to `record_appended` after the append."""
        if batch.next_offset is None:
            return self._clocks_by_kind[batch.kind]
        clock = self._clocks_by_partition.get(partition)
        if clock is None or clock.next_offset != batch.expected_offset:
            stored_clock = await self._log.get_arrival_clock(partition)
            clock = ArrivalClock(**orjson.loads(stored_clock or b"{}"))
        first_offset = batch.offsets[0] if batch.offsets else batch.next_offset
        # A partition that is read again from its start must get the same times as before.
        clock = ArrivalClock() if first_offset < clock.next_offset else copy(clock)
        clock.next_offset = batch.next_offset
        return clock

    def record_appended(self, partition: str, clock: ArrivalClock) -> None:
        """Record that `clock` is now the stored state of `partition`."""
        self._clocks_by_partition[partition] = clock
