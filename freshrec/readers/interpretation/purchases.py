"""Classifies each row of a purchases table with `classify_record`, and converts it to records."""

import polars as pl

from freshrec.readers.interpretation.cells import (
    add_missing_columns,
    encode_records,
    find_id_error,
    has_invalid_utf8,
    normalize_id,
    parse_categories,
    parse_cells,
)
from freshrec.readers.interpretation.timestamps import INVALID_TIME_REASON, TimestampParser
from recommender.user_ids import normalize_user_id
from streams.messages.classification import (
    FILTER_REASONS,
    GUEST_REASON,
    Action,
    classify_record,
    parse_event_type,
)
from streams.messages.field_aliases import PURCHASE_ALIASES
from streams.messages.field_values import GUEST_MARKERS, is_time_set, parse_number
from streams.messages.schemas import MAX_QUANTITY, MAX_VALUE

_OPTIONAL_ROLES = (*PURCHASE_ALIASES, "title", "categories")
_CLASSIFICATION_ROLES = ("type", "status", "payment_status", "cancelled_at", "quantity")
_DETAIL_COLUMNS = ("order_id", "quantity", "value")
_AMBIGUOUS_NUMBER_PATTERN = r"^[^0-9]*[1-9][0-9]{0,2}[.,][0-9]{3}[^0-9]*$"
_WHOLE_ORDER_ACTIONS = [Action.REFUND.value, Action.CANCELLATION.value, Action.RETURNED_PURCHASE.value]
_MESSAGE_TYPES = {Action.CREDIT_NOTE.value: "refund", Action.RETURNED_PURCHASE.value: "refund"}


def is_event_type_column(cells: pl.Series) -> bool:
    """Return True if `cells` are all null or include an event type. "type" may also mean a product type."""
    texts = cells.drop_nulls().unique()
    return texts.is_empty() or any(map(parse_event_type, texts))


class PurchaseInterpreter:
    """Converts the frames of a purchases table to purchase records, and collects item metadata from them.

    Rows whose user is in `guest_ids` are skipped. With `use_title_as_id`, a row with no item id uses its
    title instead.
    """

    def __init__(
        self, timestamp_parser: TimestampParser, guest_ids: tuple[str, ...], *, use_title_as_id: bool
    ) -> None:
        self._timestamp_parser = timestamp_parser
        self._guest_ids = list(map(normalize_user_id, guest_ids))
        self._use_title_as_id = use_title_as_id
        self._metadata_frames: list[pl.DataFrame] = []

    def interpret_rows(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame` with parsed columns, `skip_reason` (null for a usable row) and `warning` added."""
        needs_classification = any(role in frame.columns for role in _CLASSIFICATION_ROLES)
        frame = add_missing_columns(frame, _OPTIONAL_ROLES)
        frame = frame.with_columns(time=_join_date_and_time_of_day())

        item = pl.col("item")
        if self._use_title_as_id:
            item = item.fill_null(pl.col("title"))
        order = pl.col("order")
        frame = frame.with_columns(
            user_id=normalize_id(_normalize_user_ids(pl.col("user"))),
            item_id=normalize_id(item),
            # A damaged order id could equal that of another order.
            order_id=pl.when(find_id_error(order).is_null()).then(normalize_id(order)),
            timestamp=self._timestamp_parser.parse(frame["time"]),
            parsed_quantity=parse_cells(frame["quantity"], parse_number, pl.Float64),
            parsed_value=parse_cells(frame["value"], parse_number, pl.Float64),
            parsed_unit_price=parse_cells(frame["unit_price"], parse_number, pl.Float64),
        )
        action = self._classify_rows(frame) if needs_classification else pl.lit(Action.PURCHASE.value)
        frame = frame.with_columns(action=action)
        return frame.with_columns(skip_reason=self._find_skip_reason(), warning=_find_warning())

    def select_lines(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Return the event fields of the usable `rows` of `interpret_rows`, and collect item metadata."""
        action = pl.col("action")
        rows = rows.filter(pl.col("skip_reason").is_null())
        self._collect_item_metadata(rows.filter(action == Action.PURCHASE.value))

        quantity = pl.col("parsed_quantity").abs()
        unit_count = pl.when(quantity.is_between(0, MAX_QUANTITY, "right")).then(quantity)
        line_total = pl.col("parsed_value")
        if rows["parsed_value"].count():  # The items of one row share its value.
            line_total /= pl.len().over("line_number")
        value = line_total.fill_null(pl.col("parsed_unit_price") * unit_count.fill_null(1))
        return rows.select(
            "line_number",
            "user_id",
            "item_id",
            "timestamp",
            "action",
            "status",
            "payment_status",
            order_id=pl.when(action != Action.CREDIT_NOTE.value).then("order_id"),
            quantity=unit_count,
            value=pl.when(value.abs() <= MAX_VALUE).then(value),
        )

    def build_records(self, lines: pl.DataFrame) -> pl.DataFrame:
        """Return `line_number` and the JSON `record` of each event in the `lines` of `select_lines`."""
        action = pl.col("action")
        returned_lines = lines.filter(
            action == Action.RETURNED_PURCHASE.value, pl.col("item_id").is_not_null()
        )
        if len(returned_lines):
            # The purchase merges with its stored copy, if any, so the refund cannot take an earlier one.
            purchases = returned_lines.with_columns(action=pl.lit(Action.PURCHASE.value))
            lines = pl.concat([purchases, lines]).sort("line_number", maintain_order=True)
        detail_columns = [name for name in _DETAIL_COLUMNS if lines[name].count()]
        message_type = action.replace(_MESSAGE_TYPES)
        return encode_records(
            lines.select("line_number", "user_id", "item_id", "timestamp", *detail_columns, type=message_type)
        )

    def drain_item_metadata(self) -> pl.DataFrame | None:
        """Remove and return item records with each item's latest title and categories, or None if empty."""
        if not self._metadata_frames:
            return None
        metadata = _select_latest_per_item(pl.concat(self._metadata_frames))
        self._metadata_frames = []
        return encode_records(metadata.with_columns(parse_categories(pl.col("categories"))))

    def _classify_rows(self, frame: pl.DataFrame) -> pl.Series:
        """Return the action of each row. `classify_record` runs once for each distinct set of arguments."""
        arguments = frame.select(
            "status",
            "payment_status",
            event_type="type",
            has_cancellation_time=parse_cells(frame["cancelled_at"], is_time_set, pl.Boolean).fill_null(
                False
            ),
            quantity=pl.col("parsed_quantity").sign().cast(pl.Int8),
            has_order_id=pl.col("order_id").is_not_null(),
            is_at_midnight=self._timestamp_parser.is_midnight(pl.col("timestamp")).fill_null(False),
        )
        distinct_arguments = arguments.unique()
        actions = [classify_record(**row).value for row in distinct_arguments.iter_rows(named=True)]
        classified = distinct_arguments.with_columns(action=pl.Series(actions, dtype=pl.String))
        joined = arguments.join(
            classified, arguments.columns, "left", nulls_equal=True, maintain_order="left"
        )
        return joined["action"]

    def _collect_item_metadata(self, rows: pl.DataFrame) -> None:
        texts = pl.col("title", "categories")
        valid_texts = pl.when(~has_invalid_utf8(texts)).then(texts.str.normalize("NFC"))
        metadata = rows.select("line_number", "item_id", "timestamp", valid_texts)
        metadata = metadata.filter(pl.any_horizontal(texts.is_not_null()))
        if metadata.is_empty():
            return
        self._metadata_frames.append(_select_latest_per_item(metadata))
        # Compact when the later frames outgrow the first, so that memory is proportional to the item count.
        first_frame, *later_frames = self._metadata_frames
        if sum(map(len, later_frames)) > len(first_frame):
            self._metadata_frames = [_select_latest_per_item(pl.concat(self._metadata_frames))]

    def _find_skip_reason(self) -> pl.Expr:
        """Return the first reason that applies to a row, or null if the row is usable."""
        user_id = pl.col("user_id")
        item_id = pl.col("item_id")
        action = pl.col("action")
        time_text = pl.col("time")
        is_erasure = action == Action.ERASE.value
        is_guest = user_id.is_in(self._guest_ids) | user_id.str.to_lowercase().is_in(list(GUEST_MARKERS))
        is_whole_order = pl.col("order_id").is_not_null() & action.is_in(_WHOLE_ORDER_ACTIONS)
        filter_reasons = {filtered_action.value: reason for filtered_action, reason in FILTER_REASONS.items()}

        def skip_if(condition: pl.Expr, reason: str) -> pl.Expr:
            return pl.when(condition).then(pl.lit(reason))

        return pl.coalesce(
            "parse_error",
            skip_if(user_id.is_null() | (is_guest & ~is_erasure), GUEST_REASON),
            find_id_error(user_id),
            find_id_error(item_id),
            action.replace_strict(filter_reasons, default=None, return_dtype=pl.String),
            skip_if(item_id.is_null() & ~is_erasure & ~is_whole_order, "no item"),
            skip_if(time_text.is_null() & ~is_erasure, "no time"),
            skip_if(pl.col("timestamp").is_null() & time_text.is_not_null(), INVALID_TIME_REASON),
        )


def _normalize_user_ids(user: pl.Expr) -> pl.Expr:
    """Return `normalize_user_id` of the cell `user`, as an expression."""
    return pl.when(user.str.contains("@", literal=True)).then(user.str.to_lowercase()).otherwise(user)


def _join_date_and_time_of_day() -> pl.Expr:
    """Return `time`, with `time_of_day` appended if `time` is only a date or is at midnight."""
    date_text = pl.col("time").str.replace(r"[T ]00:00:00(\.0+)?$", "")
    # A spreadsheet stores a bare time of day with a date at the end of 1899.
    time_of_day = pl.col("time_of_day").str.extract(r"^(?:1899-12-3.[T ])?([0-9]{1,2}:.*)")
    joined_text = pl.when(~date_text.str.contains(":")).then(date_text + " " + time_of_day)
    return pl.coalesce(joined_text, pl.col("time"))


def _find_warning() -> pl.Expr:
    """Return the warning to report for a row if it is used, or null."""
    quantity = pl.col("quantity")
    return (
        pl.when(pl.col("action") == Action.CANCELLATION.value)
        .then(pl.lit("the order was cancelled, so the row removes its purchase"))
        .when(quantity.is_not_null() & pl.col("parsed_quantity").is_null())
        .then(pl.lit("the quantity is not a number, and is left out"))
        .when(quantity.str.contains(_AMBIGUOUS_NUMBER_PATTERN))
        .then(pl.lit("an ambiguous quantity; 1,234 is read as 1234, and 1.234 as a fraction"))
        .when(pl.col("item").is_null() & pl.col("item_id").is_not_null())
        .then(pl.lit("no SKU, so the title is the item's id"))
        .when(pl.any_horizontal(has_invalid_utf8(pl.col("title", "categories"))))
        .then(pl.lit("a title or category that is not UTF-8 text, and is left out"))
    )


def _select_latest_per_item(metadata: pl.DataFrame) -> pl.DataFrame:
    """Keep each item's latest row. Ties are broken by text, so the result does not depend on row order."""
    sorted_metadata = metadata.sort("timestamp", "title", "categories")
    return sorted_metadata.unique("item_id", keep="last", maintain_order=True)
