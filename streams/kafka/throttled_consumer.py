"""aiokafka consumers with bounded memory, and less overhead for each record and each fetch.

They override private hooks.
"""

import asyncio
import sys
import time
from collections import defaultdict
from functools import partial
from typing import Any, override

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.consumer.fetcher import FetchResult, PartitionRecords
from aiokafka.protocol.fetch import FetchRequest

from streams.kafka.record_reader import RecordReader

_MIN_FETCH_INTERVAL = 0.008  # seconds
_MAX_POLL_BYTES = 4_000_000  # after decompression


class RawRecordConsumer(AIOKafkaConsumer):  # type: ignore[misc]
    """A consumer whose `getmany` decodes about `_MAX_POLL_BYTES` at most, with a `RecordReader`.

    It returns the decoder's records, which lack `topic` and `partition`: aiokafka would copy each one into
    a `ConsumerRecord`, which is a third of the cost of reading it. Deserializers are not applied.
    """

    _remaining_poll_bytes = _MAX_POLL_BYTES

    @property
    def is_poll_full(self) -> bool:
        """True if the last `getmany` stopped at `_MAX_POLL_BYTES`."""
        return self._remaining_poll_bytes <= 0

    @override
    async def start(self) -> None:
        await super().start()
        self._send_original_request = self._fetcher._proc_fetch_request
        self._fetcher._proc_fetch_request = self._send_fetch_request
        self._send_client_request = self._client.send
        self._client.send = self._capture_fetch_response
        self._fetch_response: Any = None

    @override
    async def getmany(
        self, *partitions: TopicPartition, timeout_ms: float = 0, max_records: int | None = None
    ) -> Any:
        if self.is_poll_full:  # Data is still buffered, so the call below does not yield to the event loop.
            timeout_ms = 0
            await asyncio.sleep(0)
        self._remaining_poll_bytes = _MAX_POLL_BYTES
        return await super().getmany(*partitions, timeout_ms=timeout_ms, max_records=max_records)

    async def _capture_fetch_response(self, broker_id: int, request: Any, **options: Any) -> Any:
        """Send `request`, and keep a fetch response, because aiokafka's decoder does not expose its bytes."""
        response = await self._send_client_request(broker_id, request, **options)
        if isinstance(request, FetchRequest):
            self._fetch_response = response
        return response

    async def _send_fetch_request(self, assignment: Any, broker_id: int, request: Any) -> bool:
        """Send `request`, and return True if the response added anything to the fetcher's buffer."""
        has_results = bool(await self._send_original_request(assignment, broker_id, request))
        # Buffered records are decoded lazily, and no other task has run since the response arrived.
        if has_results:
            for topic, partitions in self._fetch_response.topics:
                for partition_index, *_, data in partitions:
                    result = self._fetcher._records.get(TopicPartition(topic, partition_index))
                    self._install_reader(result, data)
        self._fetch_response = None
        return has_results

    def _install_reader(self, result: Any, data: bytes) -> None:
        """If `result` is a new `FetchResult`, make it decode `data` with a `RecordReader`."""
        if isinstance(result, FetchResult) and isinstance(result._partition_records, PartitionRecords):
            original = result._partition_records
            result._partition_records = RecordReader(
                data, original.next_fetch_offset, original._aborted_transactions
            )
            result.getall = partial(self._read_records, result)  # The fetcher does not accept a subclass.

    def _read_records(self, result: Any, max_records: int | None) -> list[Any]:
        records: list[Any] = []
        if result.check_assignment(result._topic_partition):
            reader = result._partition_records
            records, byte_count = reader.read_records(max_records or sys.maxsize, self._remaining_poll_bytes)
            self._remaining_poll_bytes -= byte_count
            result._update_position()
            if reader.is_exhausted:
                result._partition_records = None
        if not result.has_more():
            del result.getall  # This breaks a reference cycle.
        return records


class ThrottledConsumer(RawRecordConsumer):
    """A consumer that sends each broker at most one fetch request every `_MIN_FETCH_INTERVAL`.

    Under steady load, immediate fetches each return a few records at a fixed cost. Under light load a
    request is already waiting at the broker, so records are not delayed.
    """

    def __init__(self, *topics: str, **options: Any) -> None:
        super().__init__(*topics, **options)
        self._last_request_times = defaultdict[int, float](float)

    @override
    async def _send_fetch_request(self, assignment: Any, broker_id: int, request: Any) -> bool:
        try:
            await asyncio.sleep(self._last_request_times[broker_id] + _MIN_FETCH_INTERVAL - time.monotonic())
        except asyncio.CancelledError:  # aiokafka's method also returns False when the assignment ends.
            return False
        self._last_request_times[broker_id] = time.monotonic()
        return await super()._send_fetch_request(assignment, broker_id, request)
