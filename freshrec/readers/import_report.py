"""Collects and prints import statistics: rows read, rows skipped, and an example for each reason."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from freshrec.console.terminal import escape_control_characters
from freshrec.errors import InputError
from streams.messages.record_batch import RecordKind
from streams.messages.schemas import Rejection, RejectionCode
from streams.messages.timestamps import format_time

_log = logging.getLogger(__name__)

_MAX_EXAMPLE_LENGTH = 300
_REJECTION_REASONS: dict[RejectionCode, str] = {
    "not_json": "not JSON",
    "bad_field": "a field is missing or wrong",
    "bad_time": "the time is not usable",
    "over_limit": "over a limit",
}


class RecordChunk(NamedTuple):
    """JSON records, with the source and the line numbers under which their rejections are reported."""

    kind: RecordKind
    source_name: str  # empty for records derived from several rows, whose rejections are not reported
    line_numbers: list[int]  # one per record
    records: list[bytes]


@dataclass
class _ReasonSummary:
    """The first example and the number of the rows that share a skip reason or a warning."""

    example: str
    row_count: int = 0


class ImportReport:
    """Accumulates the statistics of one import, and writes its messages to `output`, one line per call."""

    def __init__(self, output: Callable[[str], None] = _log.warning) -> None:
        self._output = output
        self._row_counts: Counter[str] = Counter()  # by source name
        self._skipped_row_counts: Counter[str] = Counter()  # by source name
        self._refund_count = 0
        self._expired_line_count = 0
        self._retention_cutoff = 0
        self._skip_reasons: dict[str, _ReasonSummary] = {}
        self._warnings: dict[str, _ReasonSummary] = {}
        self._catalogue_item_ids: set[str] = set()
        self._has_catalogue_match: bool | None = None  # None until purchases are compared with a catalogue
        # True while reading a pipe. It may never end, so each new skip reason is written immediately.
        self.is_live = False

    def write_line(self, line: str) -> None:
        """Write `line` with its control characters escaped."""
        self._output(escape_control_characters(line))

    def record_rows(self, source_name: str, row_count: int) -> None:
        """Count rows read from `source_name`. A `row_count` of 0 registers a source that may be empty."""
        self._row_counts[source_name] += row_count

    def record_refunds(self, refund_count: int) -> None:
        """Count used rows that are refunds."""
        self._refund_count += refund_count

    def record_expired_lines(self, line_count: int, retention_cutoff: int) -> None:
        """Record that `line_count` purchases and refunds up to `retention_cutoff` (Unix ms) were not kept."""
        self._expired_line_count = line_count
        self._retention_cutoff = retention_cutoff

    def record_item_ids(self, kind: RecordKind, get_item_ids: Callable[[], set[str]]) -> None:
        """Track whether any purchased item is in the items file. Calls `get_item_ids` only if needed."""
        if kind == "items":
            self._catalogue_item_ids |= get_item_ids()
        elif self._catalogue_item_ids and not self._has_catalogue_match:
            self._has_catalogue_match = not self._catalogue_item_ids.isdisjoint(get_item_ids())

    def record_skipped_rows(
        self, source_name: str, line_number: int, reason: str, detail: str, row_count: int = 1
    ) -> None:
        """Count `row_count` rows skipped for `reason`. `line_number` and `detail` describe the first."""
        self._skipped_row_counts[source_name] += row_count
        if reason not in self._skip_reasons:
            example = _format_example(source_name, line_number, detail)
            self._skip_reasons[reason] = _ReasonSummary(example)
            if self.is_live:
                self.write_line(f"Skipping rows like this one ({reason}). {example}")
        self._skip_reasons[reason].row_count += row_count

    def record_warning(
        self, source_name: str, line_number: int, warning: str, detail: str, row_count: int
    ) -> None:
        """Count `row_count` rows used despite `warning`. `line_number` and `detail` describe the first."""
        if warning not in self._warnings:
            self._warnings[warning] = _ReasonSummary(_format_example(source_name, line_number, detail))
        self._warnings[warning].row_count += row_count

    def record_rejections(self, rejections: list[Rejection]) -> None:
        """Count the event parser's `rejections` as skipped rows, except those with no source name."""
        for rejection in rejections:
            if rejection.topic:
                reason = _REJECTION_REASONS.get(rejection.code, rejection.code)
                self.record_skipped_rows(rejection.topic, rejection.offset, reason, rejection.reason)

    def write_summary(self) -> None:
        """Write the totals and examples. Raises `InputError` if every row of some source was skipped."""
        total_row_count = self._row_counts.total()
        if total_row_count:
            used_row_count = total_row_count - self._skipped_row_counts.total()
            refund_clause = f", {self._refund_count:,} of them refunds" if self._refund_count else ""
            verb = "Read" if self._expired_line_count else "Used"
            self.write_line(f"{verb} {used_row_count:,} of {total_row_count:,} rows{refund_clause}.")
        if self._expired_line_count:
            self.write_line(
                f"Dropped {self._expired_line_count:,} of their purchases and refunds: `retention` keeps "
                f"only those after {format_time(self._retention_cutoff)}."
            )
        self._write_reasons("Skipped", self._skip_reasons)
        self._write_reasons("Used", self._warnings)
        if self._has_catalogue_match is False:
            self.write_line(
                "Nobody bought any item of the items file. If its ids are others, see --items-id-column."
            )
        for source_name, row_count in self._row_counts.items():
            if not row_count:
                self.write_line(f"There are no rows in {source_name}.")
        for source_name, row_count in self._row_counts.items():
            if 0 < row_count <= self._skipped_row_counts[source_name]:
                raise InputError(f"No row of {source_name} could be used, for the reasons above.")

    def _write_reasons(self, prefix: str, summaries: dict[str, _ReasonSummary]) -> None:
        """Write one line per reason, in descending order of row count."""
        for reason, summary in sorted(summaries.items(), key=lambda entry: -entry[1].row_count):
            self.write_line(f"{prefix} {summary.row_count:,}: {reason}. Such as {summary.example}")


def _format_example(source_name: str, line_number: int, detail: str) -> str:
    return f"{source_name} line {line_number}: {detail}"[:_MAX_EXAMPLE_LENGTH]
