"""Converts sources to `RecordBatch` objects. Every command reads its input files through `read_batches`."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress

import msgspec
from rich.markup import escape

from freshrec.console.terminal import escape_control_characters, get_progress_display
from freshrec.readers.formats.tables import ROWS_PER_FRAME, JsonRecords
from freshrec.readers.import_report import ImportReport, RecordChunk
from freshrec.readers.interpretation.table_reader import TableReader
from freshrec.readers.reader_thread import start_reader_thread
from freshrec.readers.source import Source
from freshrec.settings.app import AppSettings
from streams.messages.record_batch import RecordBatch, RecordKind
from streams.messages.schemas import MAX_NESTING
from streams.messages.timestamps import get_wall_time_ms
from streams.serialization.message_decoder import FilteredError
from streams.serialization.nesting import check_nesting
from streams.serialization.order_mapper import OrderMapper, RecordDecoder

# A larger chunk from a pipe is a backfill, such as a piped file, and not live events.
_MAX_LIVE_CHUNK_SIZE = 500
_BACKFILL_IDLE_TIMEOUT_SECONDS = 0.1


async def read_batches(
    sources: list[Source], settings: AppSettings, report: ImportReport
) -> AsyncIterator[RecordBatch]:
    """Yield the records of `sources` in order, in batches of up to `ROWS_PER_FRAME`, and update `report`."""
    # All records from files share one arrival time, so that results do not depend on row order.
    start_time_ms = get_wall_time_ms()
    progress_display = get_progress_display()
    for source in sources:
        report.is_live = source.is_live
        label = escape(escape_control_characters(source.name))
        task_id = progress_display.add_task(label, total=1, visible=not source.is_live)
        chunks = _read_source_chunks(source, settings, report)
        async for chunk in _iterate_pipe_chunks(chunks) if source.is_live else _iterate_file_chunks(chunks):
            arrival_time_ms = get_wall_time_ms() if source.is_live else start_time_ms
            is_lagging = not source.is_live or _is_backfill(chunk)
            for batch in _split_into_batches(chunk, arrival_time_ms, is_lagging=is_lagging):
                yield batch
            progress_display.update(task_id, completed=source.fraction_read)
        progress_display.remove_task(task_id)


def _is_backfill(chunk: RecordChunk) -> bool:
    return len(chunk.records) > _MAX_LIVE_CHUNK_SIZE


def _split_into_batches(
    chunk: RecordChunk, arrival_time_ms: int, *, is_lagging: bool
) -> Iterator[RecordBatch]:
    """Yield `chunk` in batches of up to `ROWS_PER_FRAME` records. An empty chunk yields one empty batch."""
    for start in range(0, max(len(chunk.records), 1), ROWS_PER_FRAME):
        end = start + ROWS_PER_FRAME
        records = chunk.records[start:end]
        yield RecordBatch(
            kind=chunk.kind,
            topic=chunk.source_name,
            values=records,
            offsets=chunk.line_numbers[start:end],
            timestamps=[arrival_time_ms] * len(records),
            is_lagging=is_lagging,
        )


def _read_source_chunks(source: Source, settings: AppSettings, report: ImportReport) -> Iterator[RecordChunk]:
    """Yield the records of each table or JSON stream in `source`. Each step blocks on I/O."""
    has_content = False
    for content in source.read_contents(settings, report.write_line):
        has_content = True
        report.record_rows(content.name, 0)
        if isinstance(content, JsonRecords):
            yield from _read_json_chunks(content, source.kind, OrderMapper(settings), report)
        else:
            yield from TableReader(content, source.kind, settings, report).read_chunks()
    if not has_content:
        report.record_rows(source.name, 0)


def _read_json_chunks(
    content: JsonRecords, kind: RecordKind, order_mapper: OrderMapper, report: ImportReport
) -> Iterator[RecordChunk]:
    """Yield the records of `content`, without the filtered ones, and with orders mapped to messages."""
    for numbered_records in content.chunks:
        report.record_rows(content.name, len(numbered_records))
        if kind == "items":
            line_numbers = [line_number for line_number, _ in numbered_records]
            yield RecordChunk(kind, content.name, line_numbers, [record for _, record in numbered_records])
        else:
            decode_record = order_mapper.create_decoder("orders" if content.needs_order_mapping else kind)
            yield _filter_purchase_records(content, numbered_records, decode_record, report)


def _filter_purchase_records(
    content: JsonRecords,
    numbered_records: list[tuple[int, bytes]],
    decode_record: RecordDecoder,
    report: ImportReport,
) -> RecordChunk:
    """Return the chunk of the (line number, record) pairs `numbered_records`, and report the skipped ones."""
    line_numbers = []
    records: list[bytes] = []
    undated_records = []
    for line_number, record in numbered_records:
        try:
            if len(record) > 2 * MAX_NESTING:  # Shorter JSON cannot exceed the limit.
                check_nesting(record)
            messages = decode_record(record)
        except FilteredError as error:
            report.record_skipped_rows(content.name, line_number, str(error), record.decode(errors="replace"))
            continue
        except ValueError as error:
            if content.needs_order_mapping:
                report.record_skipped_rows(content.name, line_number, "it cannot be read", str(error))
                continue
            # Otherwise the event parser rejects the record.
        else:
            last_message = messages[-1]
            if last_message.type == "refund":
                report.record_refunds(1)
            if last_message.timestamp is None:
                undated_records.append((line_number, record))
            if content.needs_order_mapping:
                line_numbers.extend([line_number] * len(messages))
                records.extend(map(msgspec.json.encode, messages))
                continue
        line_numbers.append(line_number)
        records.append(record)

    if undated_records and not report.is_live:
        line_number, record = undated_records[0]
        warning = "no timestamp, so it counts as now"
        detail = record.decode(errors="replace")
        report.record_warning(content.name, line_number, warning, detail, len(undated_records))
    return RecordChunk("purchases", content.name, line_numbers, records)


async def _iterate_file_chunks(chunks: Iterator[RecordChunk]) -> AsyncIterator[RecordChunk]:
    """Advance `chunks` on demand in an executor thread, so that the event loop is not blocked."""
    while chunk := await asyncio.to_thread(next, chunks, None):
        yield chunk


async def _iterate_pipe_chunks(chunks: Iterator[RecordChunk]) -> AsyncIterator[RecordChunk]:
    """Yield `chunks` as they arrive, and an empty chunk when the pipe becomes idle after a backfill."""
    loop = asyncio.get_running_loop()
    queue: asyncio.Queue[RecordChunk | Exception | None] = asyncio.Queue()  # None is the end of input.
    queue_slot = threading.Semaphore()  # Limits the queue to one message.

    def enqueue_message(message: RecordChunk | Exception | None) -> None:
        queue_slot.acquire()
        with suppress(RuntimeError):  # The event loop is closed.
            loop.call_soon_threadsafe(queue.put_nowait, message)

    start_reader_thread(chunks, on_element=enqueue_message, on_finish=enqueue_message)
    timeout_seconds = None
    while True:
        try:
            async with asyncio.timeout(timeout_seconds):
                message = await queue.get()
            queue_slot.release()
        except TimeoutError:
            message = RecordChunk("purchases", "", [], [])
        if isinstance(message, Exception):
            raise message
        if message is None:
            return
        timeout_seconds = _BACKFILL_IDLE_TIMEOUT_SECONDS if _is_backfill(message) else None
        yield message
