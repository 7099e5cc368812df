"""Create missing topics, and fetch the end offsets of the input topics."""

from collections.abc import Iterable
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import TopicAlreadyExistsError, for_code

from recommender.events import DAY
from streams.common.errors import BrokerError
from streams.common.settings import StreamSettings, TopicRole
from streams.kafka.connection import get_client_options
from streams.messages.record_batch import RecordKind

_TOPIC_CONFIGS: dict[str, dict[str, str]] = {
    # The compaction lag limits how long an erased user's lists remain after their tombstone.
    "recommendations": {"cleanup.policy": "compact", "max.compaction.lag.ms": str(7 * DAY)},
    "notifications": {"retention.ms": str(7 * DAY)},
    "rejected": {"retention.ms": str(7 * DAY)},
}
_BROKER_DEFAULT_REPLICATION = -1
_REQUEST_TIMEOUT_MS = 10_000


class InputOffsets(NamedTuple):
    """The state of the input topics in Kafka."""

    end_offsets: dict[str, int]  # by partition name
    has_commits: bool  # The consumer group has committed a non-zero offset.


def format_partition_name(topic: str, partition: int) -> str:
    """Return `topic:partition`, the name under which the store keeps a partition's offset."""
    return f"{topic}:{partition}"


async def fetch_input_offsets(settings: StreamSettings) -> InputOffsets:
    """Query Kafka for the input topics in `settings`. Topics that do not exist are omitted."""
    # A consumer with a group id but no subscription reads the group's commits without joining it.
    consumer = AIOKafkaConsumer(
        **get_client_options(settings),
        request_timeout_ms=_REQUEST_TIMEOUT_MS,
        group_id=settings.prefix,
        enable_auto_commit=False,
        isolation_level="read_committed",
    )
    try:
        await consumer.start()
        cluster = await consumer._client.fetch_all_metadata()
        partitions = [
            TopicPartition(topic, partition_index)
            for topic in settings.get_input_topics()
            for partition_index in sorted(cluster.partitions_for_topic(topic) or ())
        ]
        end_offsets = await consumer.end_offsets(partitions) if partitions else {}
        commits = [await consumer.committed(partition) for partition in partitions if end_offsets[partition]]
        end_offsets_by_name = {
            format_partition_name(*partition): end_offset for partition, end_offset in end_offsets.items()
        }
        return InputOffsets(end_offsets_by_name, has_commits=any(commits))
    finally:
        await consumer.stop()


async def ensure_topics(settings: StreamSettings, create: Iterable[TopicRole | RecordKind] = ()) -> set[str]:
    """Create the missing topics for the roles in `create`, and return the names of all visible topics."""
    admin = AIOKafkaAdminClient(**get_client_options(settings), request_timeout_ms=_REQUEST_TIMEOUT_MS)
    try:
        await admin.start()
        existing_names = set(await admin.list_topics())
        new_topics = [
            _build_topic_spec(settings, role)
            for role in create
            if settings.get_topic_name(role) not in existing_names
        ]
        if new_topics:
            await _create_topics(admin, new_topics)
        return existing_names | {topic.name for topic in new_topics}
    finally:
        await admin.close()


async def _create_topics(admin: AIOKafkaAdminClient, topics: list[NewTopic]) -> None:
    response = await admin.create_topics(topics)
    for name, error_code, *details in response.topic_errors:
        # Another worker may have created the topic concurrently.
        if error_code and for_code(error_code) is not TopicAlreadyExistsError:
            cause = details[0] if details else for_code(error_code).__name__
            hint = "Create it yourself, or grant access to it."
            raise BrokerError(f"Kafka would not create the topic {name} ({cause}). {hint}")


def _build_topic_spec(settings: StreamSettings, role: TopicRole | RecordKind) -> NewTopic:
    partition_count = 1 if role in ("items", "rejected") else settings.partitions
    topic = NewTopic(
        settings.get_topic_name(role),
        num_partitions=partition_count,
        replication_factor=1,
        topic_configs=_TOPIC_CONFIGS.get(role),
    )
    # Kafka accepts this value, but aiokafka's constructor rejects it.
    topic.replication_factor = _BROKER_DEFAULT_REPLICATION
    return topic
