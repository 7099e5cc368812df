"""Parses dates, and detects whether a column's dates are day-first, month-first or year-first."""

import re
from collections.abc import Iterable
from datetime import date
from itertools import combinations

from freshrec.errors import InputError

# Each date order is spelled as the `--time-format` value that selects it.
DAY_FIRST = "day-first"
MONTH_FIRST = "month-first"
YEAR_FIRST = "%y/%m/%d"
_DATE_ORDERS = frozenset((DAY_FIRST, MONTH_FIRST, YEAR_FIRST))

_MONTH_NAMES = (
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
)
_MIN_MONTH_ABBREVIATION_LENGTH = 3
_CENTURY_PIVOT = 70  # Two-digit years from this one on are in the 1900s.
_MIN_PLAUSIBLE_1900S_YEAR = 90  # A leading two-digit field may be a year from 1990 to the current year.
_WEEKDAY_PATTERN = re.compile(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +")
_COMPACT_DATE_PATTERN = re.compile(r"([0-9]{4})([0-9]{2})([0-9]{2})")
_SEPARATED_DATE_PATTERN = re.compile(
    r"([0-9]+|[a-z]+)(?:st|nd|rd|th)?[-/., ]+([0-9]{1,2}|[a-z]+)(?:st|nd|rd|th)?[-/., ]+([0-9]+)\.?"
)


def parse_date_candidates(text: str) -> dict[str | None, date]:
    """Return the date that `text` denotes under each date order in which it is valid.

    The only key is None if `text` does not depend on the order: it starts with a four-digit year, or names
    its month. The result is empty if `text` is not a date.
    """
    normalized_text = _WEEKDAY_PATTERN.sub("", text.lower())
    match = _COMPACT_DATE_PATTERN.fullmatch(normalized_text) or _SEPARATED_DATE_PATTERN.fullmatch(
        normalized_text
    )
    if not match:
        return {}

    first, second, third = match.groups()
    fields_by_order: dict[str | None, tuple[str, str, str]]  # (year, month, day)
    if first.isdigit() and len(first) == 4:
        fields_by_order = {None: (first, second, third)}
    elif first.isalpha():
        fields_by_order = {None: (third, first, second)}
    elif second.isalpha():
        fields_by_order = {None: (third, second, first)}
    else:
        fields_by_order = {DAY_FIRST: (third, second, first), MONTH_FIRST: (third, first, second)}
        if len(first) == len(second) == len(third) == 2 and _is_plausible_two_digit_year(int(first)):
            fields_by_order[YEAR_FIRST] = (first, second, third)

    dates_by_order = {}
    for order, fields in fields_by_order.items():
        if parsed_date := _build_date(*fields):
            dates_by_order[order] = parsed_date
    return dates_by_order


def _is_plausible_two_digit_year(year: int) -> bool:
    return year <= date.today().year % 100 or year >= _MIN_PLAUSIBLE_1900S_YEAR


def _build_date(year: str, month: str, day: str) -> date | None:
    """Return the date, or None if it is invalid. `year` has 2 or 4 digits; `month` is a number or a name."""
    if len(year) not in (2, 4):
        return None
    try:
        year_number = int(year)
        if len(year) == 2:
            year_number += 1900 if year_number >= _CENTURY_PIVOT else 2000
        return date(year_number, _parse_month(month), int(day))
    except ValueError, OverflowError:
        return None


def _parse_month(month: str) -> int:
    """Return the number of `month`, which is a number or a prefix of a name. Raises `ValueError` if not."""
    if len(month) >= _MIN_MONTH_ABBREVIATION_LENGTH:
        for month_number, month_name in enumerate(_MONTH_NAMES, 1):
            if month_name.startswith(month):
                return month_number
    return int(month)


class DateOrderDetector:
    """Eliminates the date orders that are invalid for some value of the table `table_name`."""

    def __init__(self, table_name: str) -> None:
        self._table_name = table_name
        self._possible_orders = set(_DATE_ORDERS)
        self._eliminating_example = ""  # the last value that eliminated an order
        # For a pair of orders, the first value that they parse to different dates.
        self._ambiguous_examples: dict[frozenset[str], str] = {}
        self._iso_days_of_month: set[int] = set()
        self.has_order_dependent_dates = False

    @property
    def ambiguous_example(self) -> str | None:
        """A value that two of the remaining orders parse to different dates, or None if there is none."""
        for orders, example in self._ambiguous_examples.items():
            if orders <= self._possible_orders:
                return example
        return None

    def record_date(self, text: str, line_number: int) -> None:
        """Eliminate the orders in which `text` is invalid. Raises `InputError` if none would remain."""
        dates_by_order = {order: day for order, day in parse_date_candidates(text).items() if order}
        if not dates_by_order:
            return
        self.has_order_dependent_dates = True
        example = f"{text} (line {line_number})"
        remaining_orders = self._possible_orders & dates_by_order.keys()
        if not remaining_orders:
            raise InputError(
                f"{self._table_name} has the day and the month in both orders: "
                f"{self._eliminating_example} and {example}. "
                "A spreadsheet may have changed some; export it again, or choose with --time-format."
            )
        if remaining_orders != self._possible_orders:
            self._possible_orders = remaining_orders
            self._eliminating_example = example
        for first_order, second_order in combinations(dates_by_order, 2):
            if dates_by_order[first_order] != dates_by_order[second_order]:
                self._ambiguous_examples.setdefault(frozenset((first_order, second_order)), example)

    def record_iso_dates(self, month_day_texts: Iterable[str]) -> None:
        """Record the "MM-DD" parts of the column's ISO dates, except those whose month equals their day."""
        for month_day in month_day_texts:
            month, _, day = month_day.partition("-")
            if month != day:
                self._iso_days_of_month.add(int(day))

    def resolve_order(self) -> str:
        """Return the detected order. Raises `InputError` if it is ambiguous or the column looks corrupted."""
        if self._may_have_swapped_dates():
            raise InputError(
                f"{self._table_name} mixes dates up to the 12th with later ones like "
                f"{self._eliminating_example}, so a spreadsheet may have swapped day and month. "
                "Export it again, or give --time-format."
            )
        if example := self.ambiguous_example:
            choices = " or ".join(f"--time-format {order}" for order in sorted(self._possible_orders))
            raise InputError(
                f"{self._table_name} does not tell the day from the month in {example}. Add {choices}."
            )
        # The remaining orders agree on every value, so any deterministic choice is correct.
        return max(self._possible_orders)

    def _may_have_swapped_dates(self) -> bool:
        """Return True if every ISO date has a day up to 12, and no other date is ambiguous.

        A spreadsheet in another locale converts the dates that are valid with day and month swapped, and
        leaves the others as text.
        """
        return (
            bool(self._iso_days_of_month)
            and max(self._iso_days_of_month) <= len(_MONTH_NAMES)
            and self._possible_orders != _DATE_ORDERS
            and not self._ambiguous_examples
        )
