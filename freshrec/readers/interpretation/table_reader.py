"""Runs a table through each interpretation stage, producing the JSON records that Kafka would carry."""

from collections.abc import Iterator
from itertools import chain

import polars as pl

from freshrec.readers.column_roles import PACKED_ITEMS_ROLE_PREFIX, assign_column_roles
from freshrec.readers.formats.tables import Table, split_large_frames
from freshrec.readers.import_report import ImportReport, RecordChunk
from freshrec.readers.interpretation.cells import normalize_cells, normalize_id
from freshrec.readers.interpretation.items import ItemInterpreter
from freshrec.readers.interpretation.line_totals import (
    align_frames_to_orders,
    sum_lines_across_frames,
    sum_repeated_lines,
)
from freshrec.readers.interpretation.orders import explode_items, fill_order_fields
from freshrec.readers.interpretation.purchases import PurchaseInterpreter, is_event_type_column
from freshrec.readers.interpretation.timestamps import TimestampParser
from freshrec.settings.app import AppSettings
from streams.messages.classification import REFUND_ACTIONS
from streams.messages.field_aliases import is_event_name, normalize_name
from streams.messages.record_batch import RecordKind

# How the report names a role, where that differs from the role itself.
_ROLE_LABELS = {
    "time_of_day": "time of day",
    "payment_status": "status",
    "cancelled_at": "cancellation",
    "launched_at": "launch",
    "unit_price": "unit price",
}
_AMOUNT_ROLES = ("quantity", "value", "unit_price")


class TableReader:
    """Converts `table` to records of `kind`, and records its column roles and row counts in `report`.

    Raises `InputError` if a required column is missing or ambiguous.
    """

    def __init__(
        self,
        table: Table,
        kind: RecordKind,
        settings: AppSettings,
        report: ImportReport,
    ) -> None:
        self._table = table
        self._kind = kind
        self._report = report
        self._roles = assign_column_roles(table.name, kind, table.header, settings)
        self._timestamp_parser = TimestampParser(table.name, settings)
        self._time_roles: list[str] = [role for role in ("time", "launched_at") if role in self._roles]
        self._interpreter: ItemInterpreter | PurchaseInterpreter
        if kind == "purchases":
            self._interpreter = PurchaseInterpreter(
                self._timestamp_parser,
                self._get_guest_ids(settings),
                use_title_as_id="sku" in self._get_normalized_column_name("item"),
            )
        else:
            self._interpreter = ItemInterpreter(self._timestamp_parser)

    def read_chunks(self) -> Iterator[RecordChunk]:
        """Yield one chunk per frame. Item metadata follows at the end, or from a pipe after each frame."""
        for records in self._read_records():
            yield _build_chunk(self._kind, self._table.name, records)
            if not self._table.is_rereadable:
                yield from self._drain_item_metadata()
        yield from self._drain_item_metadata()

    def _read_records(self) -> Iterator[pl.DataFrame]:
        """Return the frames of records, in which the repeated lines of an order are summed."""
        interpreter = self._interpreter
        frames = self._read_resolved_frames()
        if isinstance(interpreter, ItemInterpreter):
            return map(interpreter.build_records, map(self._interpret_rows, frames))

        has_amounts = any(role in self._roles for role in _AMOUNT_ROLES)
        is_pipe = not self._table.is_rereadable
        if has_amounts and is_pipe:
            frames = align_frames_to_orders(frames)
        lines: Iterator[pl.DataFrame] = map(interpreter.select_lines, map(self._interpret_rows, frames))
        if has_amounts:
            lines = map(sum_repeated_lines, lines) if is_pipe else sum_lines_across_frames(lines)
        return map(interpreter.build_records, lines)

    def _interpret_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        rows = self._interpreter.interpret_rows(frame)
        self._report_rows(rows)
        return rows

    def _get_guest_ids(self, settings: AppSettings) -> tuple[str, ...]:
        if settings.guest_ids is not None:
            return settings.guest_ids
        # WooCommerce and others give guests the customer id 0. In a `user_id` column, 0 is a real user.
        return () if self._get_normalized_column_name("user") == "userid" else ("0",)

    def _read_normalized_frames(self) -> Iterator[pl.DataFrame]:
        return (explode_items(normalize_cells(frame)) for frame in self._table.read_frames(self._roles))

    def _read_resolved_frames(self) -> Iterator[pl.DataFrame]:
        """Yield frames with their order fields filled, once the column roles and the date order are final."""
        frames = self._read_normalized_frames()
        first_frame = next(frames, None)
        if first_frame is None:
            return
        if self._has_non_event_type_column(first_frame):
            del self._roles["type"]
            first_frame = first_frame.drop("type")

        reread_frames = self._read_normalized_frames if self._table.is_rereadable else None
        column_names = first_frame.columns
        projected_frames = (frame.select(column_names) for frame in chain([first_frame], frames))
        filled_frames = split_large_frames(
            self._table.name, fill_order_fields(projected_frames, reread_frames)
        )
        reported_description = ""
        for frame in self._timestamp_parser.resolve_date_order(
            filled_frames, reread_frames, self._time_roles
        ):
            # The description changes if a later frame is the first to depend on the date order.
            description = self._describe_roles()
            if description != reported_description:
                self._report.write_line(description)
                reported_description = description
            yield frame

    def _has_non_event_type_column(self, frame: pl.DataFrame) -> bool:
        """Return True if neither the name nor the cells of the "type" column indicate event types."""
        if "type" not in self._roles or is_event_name(self._get_column_name("type")):
            return False
        return not is_event_type_column(frame["type"])

    def _report_rows(self, rows: pl.DataFrame) -> None:
        """Record the counts and examples of the interpreted `rows`, counting each input line once."""
        table_name = self._table.name
        input_rows = rows.filter(pl.col("line_number").is_first_distinct())
        is_skipped = pl.col("skip_reason").is_not_null()
        used_rows = input_rows.filter(~is_skipped)

        self._report.record_rows(table_name, len(input_rows))
        for (reason,), group in input_rows.filter(is_skipped).group_by("skip_reason", maintain_order=True):
            line_number, detail = self._format_example(group)
            self._report.record_skipped_rows(table_name, line_number, str(reason), detail, len(group))
        for (warning,), group in used_rows.drop_nulls("warning").group_by("warning", maintain_order=True):
            line_number, detail = self._format_example(group)
            self._report.record_warning(table_name, line_number, str(warning), detail, len(group))
        self._report.record_item_ids(
            self._kind, lambda: set(rows.select(normalize_id(pl.col("item")))["item"])
        )
        if self._kind == "purchases":
            is_refund = used_rows["action"].is_in([action.value for action in REFUND_ACTIONS])
            self._report.record_refunds(int(is_refund.sum()))

    def _format_example(self, rows: pl.DataFrame) -> tuple[int, str]:
        """Return the line number of the first of `rows`, and its cells as "column=value" pairs."""
        row = rows.row(0, named=True)
        cells = [f"{self._get_column_name(role)}={row[role] or ''}" for role in self._roles if role in row]
        return row["line_number"], ", ".join(cells)

    def _drain_item_metadata(self) -> Iterator[RecordChunk]:
        records = self._interpreter.drain_item_metadata()
        if records is not None:
            yield _build_chunk("items", "", records)

    def _describe_roles(self) -> str:
        """Return the report line that names the column of each role."""
        time_description = self._timestamp_parser.description
        descriptions = []
        for role in self._roles:
            label = "items" if role.startswith(PACKED_ITEMS_ROLE_PREFIX) else _ROLE_LABELS.get(role, role)
            description = f"{label} from {self._get_column_name(role)}"
            if role in self._time_roles and time_description:
                description += f" ({time_description})"
            descriptions.append(description)
        return f"{self._table.name}: {', '.join(descriptions)}."

    def _get_column_name(self, role: str) -> str:
        return self._table.header[self._roles[role]].strip()

    def _get_normalized_column_name(self, role: str) -> str:
        """Return the normalized name of the column for `role`, or "" if the role has no column."""
        return normalize_name(self._get_column_name(role)) if role in self._roles else ""


def _build_chunk(kind: RecordKind, source_name: str, records: pl.DataFrame) -> RecordChunk:
    return RecordChunk(kind, source_name, records["line_number"].to_list(), records["record"].to_list())
