"""Parses text columns of dates and times to Unix milliseconds."""

import re
from collections.abc import Iterator
from datetime import date

import polars as pl

from freshrec.errors import InputError
from freshrec.readers.formats.tables import FrameReader
from freshrec.readers.interpretation.date_order import (
    DAY_FIRST,
    MONTH_FIRST,
    DateOrderDetector,
    parse_date_candidates,
)
from freshrec.settings.readers import ReadingSettings
from recommender.events import DAY, HOUR, SECOND

INVALID_TIME_REASON = "the time cannot be read; try --time-format"

_UNIX_TIME_PATTERN = r"^[0-9]{9,}(\.[0-9]*)?$"
_COMPACT_DATETIME_PATTERN = r"^((?:19|20)[0-9]{6})T?([0-9]{2})([0-9]{2})([0-9]{2})?(Z)?$"  # 20101201082600
_DATETIME_PATTERN = (
    r"(?i)^(?<date>.*?)(?:(?:T|[\s,_]+)(?<hour>[0-9]{1,2}):(?<minute>[0-5][0-9])"
    r"(?::(?<second>[0-5][0-9])?(?:[.,](?<fraction>[0-9]+))?)?\s*(?:(?<meridiem>[ap])\.?m\.?)?\s*"
    r"(?<utc>Z|UTC|GMT)?"
    r"(?:(?<offset_sign>[+-])(?<offset_hours>[0-9]{1,2}):?(?<offset_minutes>[0-9]{2})?)?)?$"
)
_DATE_GROUP_INDEX = 1  # of `date` in `_DATETIME_PATTERN`
_ORDER_DEPENDENT_DATE_PATTERN = r"^([A-Za-z]+,? +)?[0-9]{1,2}[-/. ]+[0-9]"
_ISO_MONTH_DAY_PATTERN = "^[0-9]{4}-([0-9]{2}-[0-9]{2})"

_UNIX_EPOCH = date(1970, 1, 1)
_EXCEL_EPOCH_DAYS = -25_569  # Excel's day 0, in days since the Unix epoch
_MAX_EXCEL_DAYS = 1e5
# A Unix time has the first unit whose limit it is below, or else is in nanoseconds.
_UNIX_SECONDS_LIMIT = 1e11
_UNIX_MILLISECONDS_LIMIT = 1e14
_UNIX_MICROSECONDS_LIMIT = 1e17


class TimestampParser:
    """Parses the time columns of the table `table_name`, using `time_format` and `timezone` of `settings`."""

    def __init__(self, table_name: str, settings: ReadingSettings) -> None:
        self._time_format = settings.time_format
        self._timezone = settings.timezone
        self._date_order = _infer_date_order(self._time_format)
        self._detector = DateOrderDetector(table_name)

    @property
    def description(self) -> str:
        """The time format or detected date order, and the time zone unless it is UTC. May be empty."""
        parts = []
        if self._time_format:
            parts.append(self._time_format)
        elif self._date_order and self._detector.has_order_dependent_dates:
            parts.append(self._date_order)
        if self._timezone != "UTC":
            parts.append(self._timezone)
        return ", ".join(parts)

    def resolve_date_order(
        self, frames: Iterator[pl.DataFrame], reread_frames: FrameReader | None, column_names: list[str]
    ) -> Iterator[pl.DataFrame]:
        """Yield each of `frames` once the date order of its `column_names` is known.

        The first order-dependent date triggers one full scan through `reread_frames`. For a pipe that is
        None, and frames are buffered until a value resolves the order. Raises `InputError` if none does.
        """
        buffered_frames = []
        has_scanned_table = False
        for frame in frames:
            buffered_frames.append(frame)
            if not has_scanned_table:
                self._record_dates(frame, column_names)
                if self._detector.has_order_dependent_dates:
                    if reread_frames:
                        for scanned_frame in reread_frames():
                            self._record_dates(scanned_frame, column_names)
                        has_scanned_table = True
                    elif self._detector.ambiguous_example:
                        continue
                    self._date_order = self._detector.resolve_order()
            yield from buffered_frames
            buffered_frames.clear()
        if buffered_frames:
            self._detector.resolve_order()  # Raises `InputError`, because the order is still ambiguous.

    def parse(self, texts: pl.Series) -> pl.Series:
        """Return `texts` as Unix milliseconds, with null for a value that cannot be parsed."""
        distinct_texts = texts.drop_nulls().unique()
        timestamps = self._parse_with_format(distinct_texts)
        # With a year-day-month format, the fallback would misread a non-matching value as an ISO date.
        if not re.match(r"%Y\W?%d", self._time_format or ""):
            timestamps = timestamps.fill_null(self._parse_without_format(distinct_texts))
        return texts.replace_strict(distinct_texts, timestamps, default=None, return_dtype=pl.Int64)

    def is_midnight(self, timestamp: pl.Expr) -> pl.Expr:
        """Return whether `timestamp`, in Unix milliseconds, is 00:00:00 in the configured time zone."""
        local_datetime = timestamp.cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone(self._timezone)
        return local_datetime.dt.time() == pl.time(0)

    def _record_dates(self, frame: pl.DataFrame, column_names: list[str]) -> None:
        """Pass the distinct dates in `column_names` to the detector, unless `time_format` is set."""
        if self._time_format:
            return
        for column_name in column_names:
            dates = (
                frame.filter(pl.col(column_name).str.contains(_ORDER_DEPENDENT_DATE_PATTERN))
                .select("line_number", text=column_name)
                .unique("text", keep="first", maintain_order=True)
                .select("line_number", pl.col("text").str.extract(_DATETIME_PATTERN, _DATE_GROUP_INDEX))
                .unique("text", keep="first", maintain_order=True)
                .drop_nulls()
            )
            for line_number, text in dates.rows():
                self._detector.record_date(text, line_number)
            if self._detector.has_order_dependent_dates:
                month_day_texts = frame[column_name].str.extract(_ISO_MONTH_DAY_PATTERN)
                self._detector.record_iso_dates(month_day_texts.drop_nulls().unique())

    def _parse_with_format(self, texts: pl.Series) -> pl.Series:
        """Parse `texts` with `time_format`. All are null unless that is "excel" or a strftime pattern."""
        if self._time_format == "excel":
            days = texts.str.replace(",", ".").cast(pl.Float64, strict=False)
            days = days.set(days.abs() > _MAX_EXCEL_DAYS, None)
            seconds = ((days + _EXCEL_EPOCH_DAYS) * DAY / SECOND).round()
            return self._convert_local_to_utc(seconds.cast(pl.Int64, strict=False) * SECOND)
        if not self._time_format or "%" not in self._time_format:
            return pl.Series([None] * len(texts), dtype=pl.Int64)

        polars_format = self._time_format.replace(".%f", "%.f")
        try:
            datetimes = texts.str.to_datetime(polars_format, time_unit="ms", strict=False)
        except pl.exceptions.PolarsError as error:
            summary = str(error).partition("\n")[0]
            raise InputError(f"Bad setting --time-format: {summary}") from None
        timestamps = datetimes.dt.epoch("ms")
        has_utc_offset = re.search(r"%[:#]*z|%s|%\+|Z$", self._time_format)
        return timestamps if has_utc_offset else self._convert_local_to_utc(timestamps)

    def _parse_without_format(self, texts: pl.Series) -> pl.Series:
        """Parse each of `texts` as a Unix time, or as a date with an optional time and UTC offset."""
        text = pl.col("text").str.replace(_COMPACT_DATETIME_PATTERN, "${1} ${2}:${3}:${4}${5}")
        unix_time = pl.when(text.str.contains(_UNIX_TIME_PATTERN)).then(text).cast(pl.Float64)
        fields = texts.to_frame("text").select(
            pl.when(unix_time.is_null()).then(text).str.extract_groups(_DATETIME_PATTERN).struct.unnest(),
            unix_time_ms=_convert_unix_time_to_ms(unix_time),
        )
        epoch_days_by_date = {
            date_text: self._parse_epoch_day(date_text) for date_text in fields["date"].drop_nulls().unique()
        }
        epoch_day = pl.col("date").replace_strict(epoch_days_by_date, default=None, return_dtype=pl.Int64)
        local_times, utc_offsets = fields.select(
            local_time_ms=epoch_day * DAY + _compute_time_of_day_ms(), utc_offset_ms=_compute_utc_offset_ms()
        )
        return (
            fields["unix_time_ms"]
            .fill_null(local_times - utc_offsets)
            .fill_null(self._convert_local_to_utc(local_times))
        )

    def _parse_epoch_day(self, text: str) -> int | None:
        """Return the date `text` in days since the Unix epoch, or None if it is invalid in the date order."""
        dates_by_order = parse_date_candidates(text)
        parsed_date = dates_by_order.get(None) or dates_by_order.get(self._date_order)
        return (parsed_date - _UNIX_EPOCH).days if parsed_date else None

    def _convert_local_to_utc(self, local_times: pl.Series) -> pl.Series:
        """Convert `local_times`, in milliseconds in the configured time zone, to Unix milliseconds."""
        if self._timezone == "UTC":
            return local_times

        def apply_timezone(milliseconds: pl.Series) -> pl.Series:
            datetimes = milliseconds.cast(pl.Datetime("ms")).dt.replace_time_zone(
                self._timezone, ambiguous="earliest", non_existent="null"
            )
            return datetimes.dt.epoch("ms")

        # A local time that daylight saving skips is shifted forward by one hour.
        return apply_timezone(local_times).fill_null(apply_timezone(local_times + HOUR))


def _convert_unix_time_to_ms(unix_time: pl.Expr) -> pl.Expr:
    """Infer the unit of `unix_time` from its magnitude, and return it in integer milliseconds."""
    milliseconds_per_unit = (
        pl.when(unix_time < _UNIX_SECONDS_LIMIT)
        .then(1e3)
        .when(unix_time < _UNIX_MILLISECONDS_LIMIT)
        .then(1)
        .when(unix_time < _UNIX_MICROSECONDS_LIMIT)
        .then(1e-3)
        .otherwise(1e-6)
    )
    return (unix_time * milliseconds_per_unit).round(3).cast(pl.Int64, strict=False)


def _parse_integer_group(group_name: str) -> pl.Expr:
    """Return a group of `_DATETIME_PATTERN` as an integer, which is 0 if the group did not match."""
    return pl.col(group_name).cast(pl.Int64).fill_null(0)


def _compute_time_of_day_ms() -> pl.Expr:
    """Return milliseconds since midnight from the groups of `_DATETIME_PATTERN`, or null from hour 24 on."""
    hour = _parse_integer_group("hour")
    is_pm = pl.col("meridiem").str.to_lowercase() == "p"
    hour = pl.when(is_pm.is_null()).then(hour).otherwise(hour % 12 + 12 * is_pm)
    seconds = _parse_integer_group("minute") * 60 + _parse_integer_group("second")
    milliseconds = (pl.col("fraction").fill_null("") + "000").str.head(3).cast(pl.Int64)
    return pl.when(hour < 24).then(hour * HOUR + seconds * SECOND + milliseconds)


def _compute_utc_offset_ms() -> pl.Expr:
    """Return the UTC offset from the groups of `_DATETIME_PATTERN`, or null if the value has none."""
    hours = _parse_integer_group("offset_hours")
    minutes = _parse_integer_group("offset_minutes")
    sign = pl.when(pl.col("offset_sign") == "-").then(-1).otherwise(1)
    has_offset = pl.col("utc").is_not_null() | pl.col("offset_sign").is_not_null()
    return pl.when(has_offset).then((hours * HOUR + minutes * 60 * SECOND) * sign)


def _infer_date_order(time_format: str | None) -> str | None:
    """Return the date order that `time_format` implies, or None.

    For a strftime pattern, the order applies to values that differ from it only in their time of day.
    """
    if time_format in (DAY_FIRST, MONTH_FIRST):
        return time_format
    match = re.match(r"%-?([dm])\W%-?[dm]", time_format or "")
    if match is None:
        return None
    return DAY_FIRST if match[1] == "d" else MONTH_FIRST
