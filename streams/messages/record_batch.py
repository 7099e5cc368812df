"""The unit of input: unparsed records from one partition, file or HTTP request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

RecordKind = Literal["purchases", "items", "orders"]


@dataclass(frozen=True)
class RecordBatch:
    """Consecutive records of one partition, as the parallel columns `values`, `offsets` and `timestamps`.

    For a file, `topic` is the file name and `offsets` are line numbers.
    """

    kind: RecordKind
    topic: str
    partition: int = 0
    values: Sequence[bytes | None] = ()  # None is a tombstone.
    offsets: Sequence[int] = ()
    timestamps: Sequence[int] = ()  # Unix milliseconds; the default for an event without a timestamp
    is_lagging: bool = False  # This partition has further unread records.
    expected_offset: int | None = None  # The append fails unless Redis holds this offset for the partition.
    next_offset: int | None = None  # The offset that the append stores.
    missing_offsets: range | None = None  # Earlier offsets that Kafka deleted before they were read.
    has_more: bool = False  # Further records are likely to follow, in any partition.
    topic_id: str = ""  # Distinguishes a recreated topic from an earlier one with the same name.
