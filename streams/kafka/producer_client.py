"""An idempotent aiokafka producer whose requests have a maximum size. It overrides private hooks."""

import asyncio
from collections import Counter
from collections.abc import Set
from contextlib import suppress
from typing import Any, Self

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin.config_resource import ConfigResourceType
from aiokafka.errors import KafkaError
from aiokafka.protocol.admin import DescribeConfigsRequest

from streams.common.settings import StreamSettings
from streams.kafka.connection import get_client_options

# Event Hubs closes the connection above 1,046,528 bytes. Kafka's default `message.max.bytes` is 1,048,588.
MAX_REQUEST_BYTES = 1_040_000
_PARTITION_OVERHEAD_BYTES = 16  # in a request, excluding the topic's name
_FLUSH_TIMEOUT = 2.0  # seconds
_DESCRIBE_TIMEOUT = 2.0  # seconds


class ProducerClient(AIOKafkaProducer):  # type: ignore[misc]
    """A producer that sends at most `MAX_REQUEST_BYTES` in a request. Create it with `connect`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._drain_all_batches = self._message_accumulator.drain_by_nodes
        self._message_accumulator.drain_by_nodes = self._drain_batches

    @classmethod
    async def connect(cls, settings: StreamSettings) -> Self:
        """Return a started client of the cluster in `settings`."""
        client = cls(**get_client_options(settings), enable_idempotence=True)
        try:
            await client.start()
        except BaseException:
            await client.disconnect()
            raise
        return client

    async def disconnect(self) -> None:
        """Stop the client. Records that are not flushed within `_FLUSH_TIMEOUT` are discarded."""
        try:
            await asyncio.wait_for(self.stop(), _FLUSH_TIMEOUT)
        except TimeoutError, KafkaError:
            # The sender would retry an unreachable broker indefinitely, and later deliver stale lists.
            with suppress(TimeoutError, KafkaError):
                await asyncio.wait_for(self._sender.close(), _FLUSH_TIMEOUT)
            await self.client.close()

    async def fetch_size_limit(self, topic: str) -> int:
        """Return the maximum bytes of a batch for `topic`, or `MAX_REQUEST_BYTES` if the broker hides it."""
        request = DescribeConfigsRequest([(ConfigResourceType.TOPIC, topic, ["max.message.bytes"])])
        with suppress(KafkaError, NotImplementedError, TimeoutError):
            async with asyncio.timeout(_DESCRIBE_TIMEOUT):
                response = await self.client.send(self.client.get_random_node(), request)
            for *_, entries in response.resources:  # There are no entries without the DescribeConfigs ACL.
                for name, value, *_ in entries:
                    if name == "max.message.bytes" and value:
                        return min(int(value), MAX_REQUEST_BYTES)
        return MAX_REQUEST_BYTES

    def _drain_batches(self, ignore_nodes: Set[int], muted_partitions: Set[TopicPartition]) -> Any:
        """Take the batches of each broker's next request. aiokafka would take one from every partition."""
        request_sizes = Counter[int]()  # by broker id
        deferred_partitions = set(muted_partitions)
        for partition, batches in self._message_accumulator._batches.items():
            if batches and partition not in muted_partitions:
                broker_id = self.client.cluster.leader_for_partition(partition)
                is_first = broker_id not in request_sizes
                batch_bytes = batches[0]._builder.size()
                request_sizes[broker_id] += batch_bytes + len(partition.topic) + _PARTITION_OVERHEAD_BYTES
                if not is_first and request_sizes[broker_id] > MAX_REQUEST_BYTES:
                    deferred_partitions.add(partition)
        return self._drain_all_batches(ignore_nodes, deferred_partitions)
