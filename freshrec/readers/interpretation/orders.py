"""Converts multi-item orders to one self-contained row per item.

Some exports write the order-level fields (user, time and status) on one row of an order only. That row is the
order's *primary row*, and the others are its *continuation rows*.
"""

from collections.abc import Iterator

import polars as pl

from freshrec.readers.column_roles import PACKED_ITEMS_ROLE_PREFIX
from freshrec.readers.formats.tables import LIST_SEPARATOR, FrameReader

STATUS_ROLES = ("status", "payment_status")
_ORDER_LEVEL_ROLES = ("user", "time", *STATUS_ROLES, "cancelled_at")
_PRODUCT_ID_PATTERN = r"""\bproduct_id"?\s*[:=]\s*"?[0-9]+"""


def fill_order_fields(
    frames: Iterator[pl.DataFrame], reread_frames: FrameReader | None
) -> Iterator[pl.DataFrame]:
    """Yield `frames` with the order-level fields of each primary row copied to its continuation rows.

    `reread_frames` is None for a pipe. It is called at most once, and only if a continuation row's primary
    row is neither in the same frame nor directly before it.
    """
    previous_row = None
    primary_rows = None
    for frame in frames:
        if "order" not in frame.columns:
            yield frame
            continue

        # Prepend the last row of the previous frame, because an order may span the frame boundary.
        extended_frame = frame if previous_row is None else pl.concat([previous_row, frame])
        filled_frame = _fill_continuation_rows(extended_frame.with_columns(_forward_fill_order_ids()))
        filled_frame = filled_frame[len(extended_frame) - len(frame) :]

        if reread_frames and _has_continuation_rows(filled_frame):
            if primary_rows is None:
                primary_rows = pl.concat(map(_select_primary_rows, reread_frames()))
                primary_rows = primary_rows.unique("order", keep="first")
            matching_rows = primary_rows.join(filled_frame, "order", "semi")
            filled_frame = _fill_continuation_rows(pl.concat([matching_rows, filled_frame], how="diagonal"))
            # Drop `matching_rows` again: they have no line number.
            filled_frame = filled_frame.filter(pl.col("line_number").is_not_null()).select(frame.columns)

        if len(filled_frame):
            previous_row = filled_frame.tail(1)
        yield filled_frame


def explode_items(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with one row per item, splitting list cells and WooCommerce's packed line items."""
    packed_columns = [name for name in frame.columns if name.startswith(PACKED_ITEMS_ROLE_PREFIX)]
    if packed_columns:
        packed_text = pl.concat_str(packed_columns, separator=";", ignore_nulls=True)
        return (
            frame.with_columns(item=packed_text.str.extract_all(_PRODUCT_ID_PATTERN))
            .drop(packed_columns)
            .explode("item", empty_as_null=True)
            .with_columns(pl.col("item").str.extract(r"([1-9][0-9]*)$"))
        )
    if frame["item"].str.contains(LIST_SEPARATOR, literal=True).any():
        item_lists = pl.col("item").str.split(LIST_SEPARATOR)
        return frame.with_columns(item_lists).explode("item", empty_as_null=True)
    return frame


def _forward_fill_order_ids() -> pl.Expr:
    """Return `order`, in which a row with no order id, user or time takes the previous row's order id."""
    order_id = pl.col("order")
    has_own_order = order_id.is_not_null() | pl.col("user").is_not_null() | pl.col("time").is_not_null()
    # The empty string stops the forward fill at an order that has no id.
    filled_order_id = pl.when(has_own_order).then(order_id.fill_null("")).forward_fill()
    return filled_order_id.replace("", None).alias("order")


def _fill_continuation_rows(frame: pl.DataFrame) -> pl.DataFrame:
    """Fill the null order-level fields of each continuation row from a primary row of its order.

    Primary rows are never filled: a guest's receipt may have the same number as one from another register.
    """
    if not _has_continuation_rows(frame):
        return frame
    is_continuation = _is_continuation_row(frame)

    def fill_column(role: str) -> pl.Expr:
        # The empty string stops the fill at a primary row whose field is null.
        primary_value = pl.when(~is_continuation).then(pl.col(role).fill_null(""))
        nearest_value = primary_value.forward_fill().backward_fill().over("order").replace("", None)
        return pl.when(is_continuation).then(pl.coalesce(role, nearest_value)).otherwise(role).alias(role)

    return frame.with_columns(fill_column(role) for role in _ORDER_LEVEL_ROLES if role in frame.columns)


def _is_continuation_row(frame: pl.DataFrame) -> pl.Expr:
    """Return whether a row has an order id, but no time or no value in any status column of `frame`."""
    null_statuses = [pl.col(role).is_null() for role in STATUS_ROLES if role in frame.columns]
    lacks_status = pl.all_horizontal(null_statuses or False)
    return pl.col("order").is_not_null() & (pl.col("time").is_null() | lacks_status)


def _has_continuation_rows(frame: pl.DataFrame) -> bool:
    return bool(frame.select(_is_continuation_row(frame).any()).item())


def _select_primary_rows(frame: pl.DataFrame) -> pl.DataFrame:
    """Return the order id and order-level fields of one primary row per order in `frame`."""
    roles = [role for role in ("order", *_ORDER_LEVEL_ROLES) if role in frame.columns]
    is_primary = pl.col("order").is_not_null() & ~_is_continuation_row(frame)
    return frame.filter(is_primary).select(roles).unique("order")
