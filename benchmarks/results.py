"""Benchmark results, and their output as Markdown table rows, JSON files and an SVG chart."""

import math
from html import escape
from pathlib import Path
from typing import NamedTuple

import orjson

TABLE_HEADER = (
    "| Measure | Input | freshrec | Beside | Ratio | Target |\n| --- | --- | --- | --- | --- | --- |"
)

# The chart's geometry, in pixels.
_TARGET_X = 610
_WIDTH_PER_DECADE = 105
_ROW_HEIGHT = 19
_MAX_DECADES = 1.3  # Longer bars are clipped.


class Result(NamedTuple):
    """One measurement of freshrec, the baseline that it is compared with, and any target for their ratio."""

    label: str  # what is measured, and its unit
    input_name: str
    value: float
    baseline_value: float
    baseline_name: str
    min_ratio: float | None = None
    max_ratio: float | None = None
    is_speedup: bool = False  # The values are durations, and `ratio` is `baseline_value / value`.

    @property
    def ratio(self) -> float:
        """`value / baseline_value`, or its reciprocal if `is_speedup`."""
        if self.is_speedup:
            return self.baseline_value / self.value
        return self.value / self.baseline_value

    @property
    def target_fraction(self) -> float | None:
        """The ratio relative to its target, which is met at 1 or more. None if there is no target."""
        if self.min_ratio:
            return self.ratio / self.min_ratio
        if self.max_ratio:
            return self.max_ratio / self.ratio
        return None

    def format_row(self) -> str:
        """Return this result as a row of the table that TABLE_HEADER starts."""
        cells = [
            self.label,
            self.input_name,
            format_number(self.value),
            f"{format_number(self.baseline_value)}, {self.baseline_name}",
            f"{format_number(self.ratio, 2)}x",
            self._format_target(),
        ]
        return f"| {' | '.join(cells)} |"

    def _format_target(self) -> str:
        if self.target_fraction is None:
            return ""
        target = f"≥ {self.min_ratio:g}x" if self.min_ratio else f"≤ {self.max_ratio:g}x"
        outcome = "met" if self.target_fraction >= 1 else "**missed**"
        return f"{target}, {outcome}"


def format_number(value: float, significant_digits: int = 3) -> str:
    """Format `value` with at least `significant_digits` digits, or as "0" unless it is positive."""
    if not value > 0:  # also NaN
        return "0"
    decimal_count = max(significant_digits - 1 - math.floor(math.log10(value)), 0)
    return f"{value:,.{decimal_count}f}"


def save_results(results: list[Result], path: Path) -> None:
    """Write `results` to `path`, each as a JSON array of its fields."""
    path.write_bytes(orjson.dumps([list(result) for result in results], option=orjson.OPT_SERIALIZE_NUMPY))


def load_results(path: Path) -> list[Result]:
    """Return the results that `save_results` wrote to `path`."""
    results = []
    for label, input_name, value, baseline_value, *other_fields in orjson.loads(path.read_bytes()):
        # A missing metric is NaN, which orjson writes as null.
        value = math.nan if value is None else value
        baseline_value = math.nan if baseline_value is None else baseline_value
        results.append(Result(label, input_name, value, baseline_value, *other_fields))
    return results


def render_chart(results: list[Result]) -> str:
    """Return an SVG bar chart of the distance of `results` from their targets, on a logarithmic scale."""
    rows: list[str] = []
    for result in results:
        if result.target_fraction:
            rows.append(_render_row(result, result.target_fraction, y=44 + len(rows) * _ROW_HEIGHT))
    height = 40 + len(rows) * _ROW_HEIGHT
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {height}" font-family="sans-serif" '
        f'font-size="12" fill="#15211d"><rect width="800" height="{height}" fill="#fff"/>'
        f'<text x="{_TARGET_X}" y="20" text-anchor="middle">missed ← target → met</text>{"".join(rows)}'
        f'<path d="M{_TARGET_X} 28V{height}" stroke="#15211d"/></svg>\n'
    )


def _render_row(result: Result, target_fraction: float, y: int) -> str:
    signed_width = _WIDTH_PER_DECADE * max(min(math.log10(target_fraction), _MAX_DECADES), -_MAX_DECADES)
    left = _TARGET_X + min(signed_width, 0)
    right = _TARGET_X + max(signed_width, 0)
    colour = "#087a55" if target_fraction >= 1 else "#c0342b"
    return (
        f'<text x="8" y="{y}">{escape(result.label.replace("`", ""))}</text>'
        f'<text x="310" y="{y}" fill="#5d6c67">{escape(result.input_name)}</text>'
        f'<rect x="{left:.0f}" y="{y - 11}" width="{abs(signed_width) + 1:.0f}" height="14" fill="{colour}"/>'
        f'<text x="{right + 6:.0f}" y="{y}">{format_number(result.ratio, 2)}x</text>'
    )
