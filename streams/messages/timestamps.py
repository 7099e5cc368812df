"""Conversion between message timestamps and Unix milliseconds."""

import re
import time
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)
# A smaller number is in seconds. As seconds this is the year 5138; as milliseconds, 1973.
_MILLISECONDS_THRESHOLD = 1e11
_MIN_TIMESTAMP_MS = -62_135_596_800_000  # the start of the year 1
_MAX_TIMESTAMP_MS = 253_402_300_799_999  # the end of the year 9999
# In text, a shorter number is a date such as 20101201, or a spreadsheet's day count, and not Unix time.
_UNIX_TIME_PATTERN = re.compile(r"-?\d{9,}(\.\d*)?", re.ASCII)


def parse_time(value: str | float) -> int:
    """Return `value` in Unix milliseconds, or raise ValueError.

    `value` is RFC 3339 text (UTC if it has no offset), or Unix seconds or milliseconds.
    """
    if type(value) is int and 0 <= value <= _MAX_TIMESTAMP_MS:  # Fast path: no rounding is needed.
        return value * 1000 if value < _MILLISECONDS_THRESHOLD else value
    try:
        if isinstance(value, str) and not _UNIX_TIME_PATTERN.fullmatch(value):
            date_time = datetime.fromisoformat(value.upper())
            if not date_time.tzinfo:
                date_time = date_time.replace(tzinfo=UTC)
            milliseconds = (date_time - _EPOCH) // _MILLISECOND
        else:
            unix_time = float(value)
            if abs(unix_time) < _MILLISECONDS_THRESHOLD:
                unix_time = round(unix_time * 1000, 3)  # Remove the float error before truncating.
            milliseconds = int(unix_time)
        if _MIN_TIMESTAMP_MS <= milliseconds <= _MAX_TIMESTAMP_MS:
            return milliseconds
    except ValueError, OverflowError:
        pass
    raise ValueError(
        f"{value!r:.40} is not a time: use 2027-01-02T10:00:00Z, or Unix seconds or milliseconds"
    )


def format_time(milliseconds: int) -> str:
    """Return Unix `milliseconds` as RFC 3339 text in UTC, without a fraction if that is zero."""
    date_time = _EPOCH + milliseconds * _MILLISECOND
    precision = "milliseconds" if milliseconds % 1000 else "seconds"
    return date_time.isoformat(timespec=precision).replace("+00:00", "Z")


def get_wall_time_ms() -> int:
    """Return the system time in Unix milliseconds."""
    return time.time_ns() // 1_000_000
