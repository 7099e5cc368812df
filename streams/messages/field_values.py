"""Parsers for the text of a message's field or a table's cell. None of them raises an exception."""

import re
import unicodedata

from streams.messages.field_aliases import normalize_name
from streams.messages.schemas import MAX_QUANTITY, MAX_VALUE

# Lower-case texts that mean null.
NULL_MARKERS = frozenset(
    (
        "",
        "null",
        "nan",
        "na",
        "n/a",
        "#n/a",
        "none",
        "\\n",
        "nat",
        "```",
        "<na>",
        "(null)",
        "undefined",
        "-",
        "0000-00-00",
        "0000-00-00 00:00:00",
    )
)
# Lower-case user ids that mean a guest. "Na" and "Nat" are also personal names.
GUEST_MARKERS = NULL_MARKERS - {"na", "nat"} | {"guest"}
AMOUNT_DECIMALS = 6  # Rounding makes a sum or product independent of the order of its operands.

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "instock"), True),
    **dict.fromkeys(("false", "no", "n", "outofstock", "soldout"), False),
}
_PLAIN_NUMBER_PATTERN = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_FORMATTED_NUMBER_PATTERN = re.compile(
    r"(?P<sign>[(+\-\u2212\u2013]?)\s*+(?:(?:[$€£¥₹]|[A-Z]{3}\s)\s*+(?P<inner_sign>-?))?"
    r"(?P<digits>[0-9.,][0-9.,'\u2019\s]*+)"
)
_GROUP_SEPARATOR_PATTERN = re.compile(r"['\u2019\s]")
_COMMA_GROUP_PATTERN = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_FLOAT_ID_PATTERN = re.compile(r"([0-9]+)[.,]0")
_ZERO_DATE_PREFIXES = ("0000-", "0001-01-01")  # what MySQL, Go and .NET write for an unset time


def parse_number(text: str) -> float | None:
    """Return the number in `text`, which may be infinite, or None if it has none.

    "(2)" and "2-" are negative. A currency, digit groups and a trailing unit are allowed. The last point or
    comma is the decimal separator, unless it repeats or is the comma of a number such as "1,234".
    """
    if _PLAIN_NUMBER_PATTERN.fullmatch(text):
        return float(text)
    match = _FORMATTED_NUMBER_PATTERN.match(text)
    if match is None:
        return None
    digits = _GROUP_SEPARATOR_PATTERN.sub("", match["digits"])
    separator = max(".,", key=digits.rfind)
    fraction = ""
    if digits.count(separator) == 1 and not _COMMA_GROUP_PATTERN.fullmatch(digits):
        digits, _, fraction = digits.partition(separator)
    digits = digits.replace(",", "").replace(".", "")
    if not (digits or fraction):
        return None
    number = float(f"{digits}.{fraction}")
    is_negative = match["sign"] not in ("", "+") or match["inner_sign"] or text.endswith("-")
    return -number if is_negative else number


def parse_boolean(text: str) -> bool | None:
    """Return `text` as a boolean, or None if it is not one. A positive number is true."""
    number = parse_number(text)
    return _BOOLEANS.get(normalize_name(text)) if number is None else number > 0


def is_time_set(text: str) -> bool:
    """Return whether the non-null `text` of a field such as `cancelled_at` is not a placeholder."""
    return not text.startswith(_ZERO_DATE_PREFIXES) and text.lower() not in ("0", "0.0", "false", "no")


def normalize_order_id(order_id: str | int) -> str | None:
    """Return the canonical spelling of `order_id`, or None if it is a null marker."""
    text = str(order_id).strip()
    if text.lower() in NULL_MARKERS:
        return None
    match = _FLOAT_ID_PATTERN.fullmatch(text)
    return match[1] if match else unicodedata.normalize("NFC", text)


def get_unit_count(quantity: float | None) -> float | None:
    """Return the magnitude of `quantity`, or None if it is 0 or over MAX_QUANTITY."""
    return abs(quantity) if quantity and abs(quantity) <= MAX_QUANTITY else None


def limit_value(value: float | None) -> float | None:
    """Return `value`, or None if its magnitude is over MAX_VALUE."""
    return value if value is not None and abs(value) <= MAX_VALUE else None
