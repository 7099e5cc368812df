"""Parse record batches into events. An invalid record becomes a rejection and never raises an exception."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import msgspec
import numpy as np

from recommender.events import (
    DAY,
    DETAIL_FIELDS,
    HOUR,
    MIN_VALID_TIME,
    WHOLE_ORDER,
    Erasure,
    Events,
    EventType,
    ItemChange,
    hash_order_id,
)
from recommender.index.catalogue import encode_attribute_fields
from streams.messages.field_values import normalize_order_id
from streams.messages.record_batch import RecordBatch
from streams.messages.schemas import (
    MAX_ID_LENGTH,
    MAX_NESTING,
    MAX_RECORD_BYTES,
    MAX_REJECTED_VALUE_BYTES,
    Rejection,
    RejectionCode,
)
from streams.messages.timestamps import format_time, get_wall_time_ms, parse_time
from streams.serialization.arrival_clock import ArrivalClock
from streams.serialization.message_decoder import FilteredError, PurchaseDecoder, decode_item
from streams.serialization.nesting import NestingError, check_nesting
from streams.serialization.order_mapper import OrderMapper, RecordDecoder

_MIN_OVERLONG_INTEGER_ID = 10**MAX_ID_LENGTH
_MAX_REASON_LENGTH = 500  # characters
_EVENT_TYPE_BY_NAME = {member.name.lower(): member.value for member in EventType}
_PURCHASE = EventType.PURCHASE.value
# The fields that are zero in a plain purchase.
_SPARSE_FIELDS = [("event_type", "u1"), *DETAIL_FIELDS]
_SPARSE_NAMES = [name for name, _ in _SPARSE_FIELDS]
# A timestamp is at most a day ahead of the wall clock. With a longer lead, the record's time is wrong.
_MAX_LEAD = DAY + HOUR

# Takes a record's value, its timestamp in Unix milliseconds and its clock. Raises ValueError to reject it,
# or FilteredError to skip it.
_RecordParser = Callable[[bytes, int, ArrivalClock], None]
_ClockedBatches = Sequence[tuple[RecordBatch, ArrivalClock]]


class ParseResult(NamedTuple):
    """The outcome of parsing. Each record is accepted into `events`, rejected or counted as filtered."""

    events: Events
    rejections: list[Rejection]
    filtered_count: int = 0


class _InvalidRecordError(ValueError):
    """A validation failure with an explicit rejection code."""

    def __init__(self, code: RejectionCode, reason: str) -> None:
        super().__init__(reason)
        self.code = code


class _EventTimeCache(dict[str | float, int]):
    """Maps a `timestamp` value to Unix milliseconds, and validates each distinct value once.

    The records of one basket usually have the same value.
    """

    def __init__(self) -> None:
        self._max_time = get_wall_time_ms() + DAY

    def __missing__(self, value: str | float) -> int:
        time = _parse_time_field("timestamp", value)
        if time < MIN_VALID_TIME:
            raise _InvalidRecordError("bad_time", f"{format_time(time)} is before 1990 - at `$.timestamp`")
        if time > self._max_time:
            raise _InvalidRecordError(
                "bad_time", f"{format_time(time)} is over a day in the future - at `$.timestamp`"
            )
        self[value] = time
        return time


def parse_batches(
    *batches: RecordBatch,
    mapper: OrderMapper | None = None,
    clocks: Sequence[ArrivalClock] | None = None,
    on_filtered: Callable[[int, str], None] | None = None,
) -> ParseResult:
    """Parse `batches`, which must all have the same kind. `mapper` converts orders and applies `guest_ids`.

    `clocks` has the clock of each batch's partition, which dates its undated events and is advanced.
    `on_filtered` is called with the offset of each filtered record, and the reason.
    """
    clocked_batches = list(zip(batches, clocks or [ArrivalClock() for _ in batches], strict=True))
    kind = batches[0].kind
    if kind == "items":
        return _parse_items(clocked_batches)
    decode_record = mapper.create_decoder(kind) if mapper else PurchaseDecoder().decode_record
    return _parse_purchases(clocked_batches, decode_record, on_filtered)


def _parse_purchases(
    batches: _ClockedBatches, decode_record: RecordDecoder, on_filtered: Callable[[int, str], None] | None
) -> ParseResult:
    """Parse the interactions and erasures in the messages that `decode_record` returns."""
    event_times = _EventTimeCache()
    hash_order = cache(_hash_order)  # The lines of an order are usually adjacent records.
    user_ids: list[str] = []
    item_ids: list[str] = []
    times: list[int] = []
    detailed_lines: list[int] = []  # the indexes of the lines that have `details`
    details: list[tuple[int, int, float, float, int]] = []  # _SPARSE_FIELDS
    erasures: list[Erasure] = []

    def parse_record(value: bytes, record_time: int, clock: ArrivalClock) -> None:
        for message in decode_record(value):
            if len(value) > MAX_ID_LENGTH:
                _check_id_digits(message.user_id, message.item_id, *message.item_ids or ())
            user_id = str(message.user_id)
            timestamp = message.timestamp
            time = event_times[record_time if timestamp is None else timestamp]
            event_type = _PURCHASE
            if message.type is not None:
                if message.type == "erase":
                    time = clock.receive_event(time, is_erasure=True) if timestamp is None else time
                    erasures.append(Erasure(user_id, time))
                    return
                event_type = _EVENT_TYPE_BY_NAME[message.type]
            order_hash = 0 if message.order_id is None else hash_order(message.order_id)
            item_id = message.item_id
            basket = message.item_ids
            if item_id is None and not basket:
                if event_type == _PURCHASE or not order_hash:
                    raise _InvalidRecordError(
                        "bad_field", "Object missing required field `item_id` or `item_ids`"
                    )
                if message.quantity and event_type == EventType.REFUND:
                    raise _InvalidRecordError("bad_field", "A refund with `quantity` requires `item_id`")
                item_id = WHOLE_ORDER
            elif basket and item_id is not None:
                basket = [item_id, *basket]

            lead_ms = 0
            if timestamp is None:
                received_at = clock.receive_event(time)
                time = clock.date_interaction(is_reversal=event_type != _PURCHASE)
                lead_ms = time - received_at
            elif record_time < time <= record_time + _MAX_LEAD:
                lead_ms = clock.receive_future_interaction(time, record_time)
            elif time > clock.max_dated_time:
                clock.max_dated_time = time

            if event_type or lead_ms or order_hash or message.quantity or message.value:
                quantity = message.quantity or 0
                revenue = (message.value or 0) if event_type == _PURCHASE else abs(message.value or 0)
                if basket:
                    repeat_counts = Counter(map(str, basket))  # An item that is named twice is one line.
                    detailed_lines.extend(range(len(times), len(times) + len(repeat_counts)))
                    for count in repeat_counts.values():
                        line_value = revenue * count / len(basket)
                        details.append((event_type, order_hash, line_value, quantity * count, lead_ms))
                    basket = list(repeat_counts)
                else:
                    detailed_lines.append(len(times))
                    details.append((event_type, order_hash, revenue, quantity, lead_ms))
            if basket:
                for item_id in basket:
                    user_ids.append(user_id)
                    item_ids.append(str(item_id))
                    times.append(time)
            else:  # Most records have one item, and skip the loop.
                user_ids.append(user_id)
                item_ids.append(str(item_id))
                times.append(time)

    rejections, filtered_count = _parse_records(batches, parse_record, on_filtered)
    events = Events.from_lines(user_ids, item_ids, np.array(times, np.int64))
    if details:
        events.lines[_SPARSE_NAMES][detailed_lines] = np.array(details, _SPARSE_FIELDS)
    return ParseResult(replace(events, erasures=erasures).normalize_user_ids(), rejections, filtered_count)


def _parse_items(batches: _ClockedBatches) -> ParseResult:
    event_times = _EventTimeCache()
    changes: list[ItemChange] = []

    def parse_record(value: bytes, record_time: int, clock: ArrivalClock) -> None:
        message = msgspec.structs.asdict(decode_item(value))
        if len(value) > MAX_ID_LENGTH:
            _check_id_digits(message["item_id"])
        fields = {name: field_value for name, field_value in message.items() if field_value is not None}
        item_id = str(fields.pop("item_id"))
        is_dated = "timestamp" in fields
        time = event_times[fields.pop("timestamp", record_time)]
        if "launched_at" in fields:
            fields["launched_at"] = _parse_time_field("launched_at", fields["launched_at"])
        fields |= encode_attribute_fields(fields.pop("attributes", {}))
        sequence = 0
        # A change that is dated ahead of its arrival would outrank the later ones, so it counts as undated.
        if not is_dated or record_time < time <= record_time + _MAX_LEAD:
            time, sequence = clock.date_item_change(record_time if is_dated else time)
        elif time > clock.max_dated_time:
            clock.max_dated_time = time
        changes.append(ItemChange(item_id, time, fields, sequence))

    rejections, _ = _parse_records(batches, parse_record)
    return ParseResult(Events(item_changes=changes), rejections)


def _parse_records(
    batches: _ClockedBatches,
    parse_record: _RecordParser,
    on_filtered: Callable[[int, str], None] | None = None,
) -> tuple[list[Rejection], int]:
    """Call `parse_record` on each record within the size limits. Return the rejections and filtered count."""
    rejections = []
    filtered_count = 0
    for batch, clock in batches:
        for value, offset, record_time in zip(batch.values, batch.offsets, batch.timestamps, strict=True):
            try:
                if value is None:
                    raise _InvalidRecordError(
                        "no_value", "a tombstone (a record with no value) is not an event"
                    )
                if len(value) > 2 * MAX_NESTING:  # Shorter JSON cannot exceed either limit.
                    if len(value) > MAX_RECORD_BYTES:
                        raise _InvalidRecordError(
                            "over_limit", f"the record is larger than the limit of {MAX_RECORD_BYTES:,} bytes"
                        )
                    check_nesting(value)
                parse_record(value, record_time, clock)
            except ValueError as error:
                rejections.append(_build_rejection(batch, offset, value, error))
            except FilteredError as error:
                filtered_count += 1
                if on_filtered:
                    on_filtered(offset, str(error))
    return rejections, filtered_count


def _hash_order(order_id: str | int) -> int:
    """Return the hash that is stored for `order_id`, or 0 if it is a null marker."""
    canonical_id = normalize_order_id(order_id)
    return 0 if canonical_id is None else hash_order_id(canonical_id)


def _build_rejection(batch: RecordBatch, offset: int, value: bytes | None, error: ValueError) -> Rejection:
    value_prefix = None
    if value is not None:
        value_prefix = value[:MAX_REJECTED_VALUE_BYTES].decode(errors="backslashreplace")
    return Rejection(
        reason=str(error)[:_MAX_REASON_LENGTH],
        code=_get_rejection_code(error),
        topic=batch.topic,
        partition=batch.partition,
        offset=offset,
        length=len(value or b""),
        value=value_prefix,
    )


def _get_rejection_code(error: ValueError) -> RejectionCode:
    if isinstance(error, _InvalidRecordError):
        return error.code
    if isinstance(error, NestingError):
        return "over_limit"
    if isinstance(error, msgspec.ValidationError):
        return "bad_field"
    return "not_json"


def _parse_time_field(field_name: str, value: str | float) -> int:
    try:
        return parse_time(value)
    except ValueError as error:
        raise _InvalidRecordError("bad_time", f"{error} - at `$.{field_name}`") from None


def _check_id_digits(*ids: str | int | None) -> None:
    """Reject integer `ids` of more than MAX_ID_LENGTH digits. The decoder limits only string ids."""
    if any(isinstance(id_, int) and abs(id_) >= _MIN_OVERLONG_INTEGER_ID for id_ in ids):
        raise _InvalidRecordError("over_limit", f"an id is longer than the limit of {MAX_ID_LENGTH} digits")
