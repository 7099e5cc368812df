"""Sums the quantities and values of the rows that repeat one item of one order.

The index keeps the greatest quantity among the records of one purchase, and counts identical refunds once. So
a table's repeated rows must become one record.
"""

import io
import queue
import tempfile
from collections.abc import Iterator

import polars as pl

from freshrec.readers.formats.tables import ROWS_PER_FRAME
from freshrec.readers.reader_thread import start_reader_thread
from streams.messages.classification import Action
from streams.messages.field_values import AMOUNT_DECIMALS

# Rows with different statuses are versions of one line, as in a status history, and are not summed.
_KEY_COLUMNS = ("user_id", "item_id", "order_id", "action", "status", "payment_status", "key_time")
_MAX_SPOOL_MEMORY_BYTES = 32 * 2**20
_MAX_LIVE_FRAME_SIZE = 500  # rows; a larger frame from a pipe is part of a backfill
_LIVE_IDLE_TIMEOUT_SECONDS = 0.1
_BACKFILL_IDLE_TIMEOUT_SECONDS = 2.0


def sum_repeated_lines(lines: pl.DataFrame) -> pl.DataFrame:
    """Return `lines`, from `PurchaseInterpreter.select_lines`, with each group of repeats as one line."""
    quantity = pl.col("quantity")
    value = pl.col("value")
    totals = (
        _add_key_time(lines)
        .group_by(_KEY_COLUMNS, maintain_order=True)
        .agg(
            pl.col("line_number", "timestamp").min(),
            quantity.sum(),
            value.sum(),
            unknown_quantity_count=quantity.null_count(),
            value_count=value.count(),
        )
    )
    return totals.with_columns(
        pl.when(pl.col("unknown_quantity_count") == 0).then(quantity.round(AMOUNT_DECIMALS)),
        pl.when(pl.col("value_count") > 0).then(value.round(AMOUNT_DECIMALS)),
    ).select(lines.columns)


def sum_lines_across_frames(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Consume `frames`, then yield them with each group of repeats as one line, in its first frame.

    The frames are spooled to a temporary file. Memory holds a hash for each line, and the lines whose group
    spans frames.
    """
    with tempfile.SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES) as spool:
        frame_sizes = []  # bytes
        key_hashes = pl.Series(dtype=pl.UInt64)
        for frame in map(sum_repeated_lines, frames):
            frame_hashes = _add_key_time(frame).select(_KEY_COLUMNS).hash_rows()
            key_hashes.append(frame_hashes)
            buffer = io.BytesIO()
            frame.with_columns(key_hash=frame_hashes).write_ipc(buffer, compression="lz4")
            frame_sizes.append(spool.write(buffer.getvalue()))

        def read_frames() -> Iterator[pl.DataFrame]:
            spool.seek(0)
            return (pl.read_ipc(io.BytesIO(spool.read(size))) for size in frame_sizes)

        key_hashes = key_hashes.sort()
        repeated_hashes = key_hashes.filter(key_hashes == key_hashes.shift())
        del key_hashes
        if repeated_hashes.is_empty():
            yield from (frame.drop("key_hash") for frame in read_frames())
            return

        # A hash only selects candidates. `sum_repeated_lines` compares the keys themselves.
        def is_repeated(frame: pl.DataFrame) -> pl.Series:
            indexes = repeated_hashes.search_sorted(frame["key_hash"])
            return repeated_hashes.gather(indexes % len(repeated_hashes)) == frame["key_hash"]

        repeats = pl.concat(frame.filter(is_repeated(frame)) for frame in read_frames())
        totals = sum_repeated_lines(repeats.drop("key_hash"))
        for frame in read_frames():
            is_in_frame = pl.col("line_number").is_in(frame["line_number"].implode())
            other_lines = frame.filter(~is_repeated(frame)).drop("key_hash")
            yield pl.concat([other_lines, totals.filter(is_in_frame)]).sort(
                "line_number", maintain_order=True
            )


def align_frames_to_orders(frames: Iterator[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    """Yield the rows of a pipe's `frames`, so that the adjacent rows of an order are in one frame.

    The last order's rows are buffered until another order begins, or the pipe is idle.
    """
    messages: queue.Queue[pl.DataFrame | Exception | None] = queue.Queue(1)  # None is the end of input.
    start_reader_thread(frames, on_element=messages.put, on_finish=messages.put)
    buffered_frames: list[pl.DataFrame] = []
    timeout_seconds = None
    while True:
        try:
            message = messages.get(timeout=timeout_seconds)
        except queue.Empty:
            yield buffered_frames.pop()
            timeout_seconds = None
            continue
        if not isinstance(message, pl.DataFrame):
            yield from buffered_frames
            if message is not None:
                raise message
            return
        if message.is_empty():
            continue

        frame = pl.concat([*buffered_frames, message])
        key_columns: list[str] = [role for role in ("order", "user") if role in frame.columns]
        if "order" not in frame.columns or frame["order"][-1] is None:
            key_columns.append("time")
        run_ids = frame.select(pl.struct(key_columns).rle_id()).to_series()
        last_order_size = int((run_ids == run_ids[-1]).sum())
        if last_order_size >= ROWS_PER_FRAME:
            buffered_frames = []
            timeout_seconds = None
            yield frame
            continue
        buffered_frames = [frame.tail(last_order_size)]
        is_backfill = len(message) > _MAX_LIVE_FRAME_SIZE
        timeout_seconds = _BACKFILL_IDLE_TIMEOUT_SECONDS if is_backfill else _LIVE_IDLE_TIMEOUT_SECONDS
        if last_order_size < len(frame):
            yield frame.head(-last_order_size)


def _add_key_time(lines: pl.DataFrame) -> pl.DataFrame:
    """Add `key_time`, which is null where the order id alone identifies a line."""
    needs_time = pl.col("order_id").is_null() | (pl.col("action") == Action.REFUND.value)
    return lines.with_columns(key_time=pl.when(needs_time).then("timestamp"))
