"""`freshrec send`: publish the events in files to Kafka."""

import asyncio
import logging
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from freshrec.cli.options import (
    INPUT_TOPIC_SETTINGS,
    KAFKA_SETTINGS,
    READER_SETTINGS,
    ItemsFileOption,
    PurchaseFilesArgument,
    with_settings,
)
from freshrec.console.terminal import get_progress_display, print_lines
from freshrec.settings.app import AppSettings

if TYPE_CHECKING:
    from freshrec.readers.source import Source
    from streams.kafka.producer import Producer
    from streams.messages.record_batch import RecordBatch
    from streams.messages.schemas import Rejection

_log = logging.getLogger(__name__)

_SEND_TIMEOUT_SECONDS = 30.0


@with_settings(*READER_SETTINGS, *KAFKA_SETTINGS, *INPUT_TOPIC_SETTINGS, "partitions")
def send(
    settings: AppSettings,
    files: PurchaseFilesArgument,
    items: ItemsFileOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the summary, and send nothing.")] = False,
) -> None:
    """Publish files to Kafka as events.

    Sending a dated event twice is harmless, and a later export cancels the orders that it shows as cancelled.
    """
    from freshrec.readers.source import open_sources

    sources = open_sources(files, items)
    with get_progress_display():
        if dry_run:
            asyncio.run(_validate_sources(settings, sources))
        else:
            asyncio.run(_send_sources(settings, sources))


async def _validate_sources(settings: AppSettings, sources: list[Source]) -> None:
    """Parse `sources`, and print the import report to standard output."""
    from freshrec.readers.batches import read_batches
    from freshrec.readers.import_report import ImportReport
    from streams.serialization.event_parser import parse_batches

    report_lines: list[str] = []
    report = ImportReport(report_lines.append)
    try:
        async for batch in read_batches(sources, settings, report):
            report.record_rejections(parse_batches(batch).rejections)
        report.write_summary()
    finally:
        get_progress_display().stop()
        print_lines(line.encode() for line in report_lines)


async def _send_sources(settings: AppSettings, sources: list[Source]) -> None:
    """Publish the records of `sources`, creating each input topic on first use."""
    from freshrec.readers.batches import read_batches
    from freshrec.readers.import_report import ImportReport
    from streams.common.errors import BrokerError
    from streams.kafka.connection import translate_kafka_errors
    from streams.kafka.producer import open_producer
    from streams.kafka.topics import ensure_topics
    from streams.messages.record_batch import RecordKind
    from streams.serialization.event_parser import parse_batches

    report = ImportReport()
    sent_counts = Counter[RecordKind]()
    oversized_counts = Counter[str]()  # valid records, by topic
    # Each count is read once, so that adding partitions does not move a user or an item within the run.
    partition_counts: dict[str, int] = {}
    async with translate_kafka_errors(settings), open_producer(settings) as producer:
        async for batch in read_batches(sources, settings, report):
            rejections = parse_batches(batch).rejections
            report.record_rejections(rejections)
            if not any(batch.values):
                continue
            topic = settings.get_topic_name(batch.kind)
            if topic not in partition_counts:
                await ensure_topics(settings, create=[batch.kind])
                partition_counts[topic] = await producer.count_partitions(topic)
            async with asyncio.timeout(_SEND_TIMEOUT_SECONDS):
                sent_count, refusals = await _send_batch(producer, topic, partition_counts[topic], batch)
            sent_counts[batch.kind] += sent_count
            invalid_lines = {rejection.offset for rejection in rejections}
            if refusals := [refusal for refusal in refusals if refusal.offset not in invalid_lines]:
                report.record_rejections(refusals)
                oversized_counts[topic] += len(refusals)
    try:
        report.write_summary()
    finally:
        for kind, count in sent_counts.items():
            _log.info("Sent %s records to %s.", f"{count:,}", settings.get_topic_name(kind))
    if oversized_counts:
        raise BrokerError(
            f"{oversized_counts.total():,} records exceed max.message.bytes of "
            f"{' and '.join(oversized_counts)}, and were not sent. Increase it, and send them again."
        )


async def _send_batch(
    producer: Producer, topic: str, partition_count: int, batch: RecordBatch
) -> tuple[int, list[Rejection]]:
    """Produce `batch` to `topic`. Return the number sent, and a rejection for each record that it refuses."""
    from streams.kafka.record_keys import create_unique_records, extract_partition_keys
    from streams.messages.schemas import MAX_RECORD_BYTES, MAX_REJECTED_VALUE_BYTES, Rejection

    # The parser has already reported the records that exceed `MAX_RECORD_BYTES`.
    indexes = [index for index, value in enumerate(batch.values) if value and len(value) <= MAX_RECORD_BYTES]
    values = [batch.values[index] or b"" for index in indexes]
    _, oversized_indexes = await producer.send(
        topic,
        create_unique_records(values),
        batch.timestamps[0],
        partition_count,
        partition_keys=extract_partition_keys(batch.kind, values),
    )
    refusals = [
        Rejection(
            reason=f"the record exceeds max.message.bytes of {topic}",
            code="over_limit",
            topic=batch.topic,
            partition=batch.partition,
            offset=batch.offsets[indexes[index]],
            length=len(values[index]),
            value=values[index][:MAX_REJECTED_VALUE_BYTES].decode(errors="backslashreplace"),
        )
        for index in oversized_indexes
    ]
    return len(values) - len(refusals), refusals
