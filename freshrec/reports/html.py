"""Renders evaluation results as one self-contained HTML file, with no scripts or external resources."""

from html import escape

from freshrec.reports.results import (
    METRIC_LABELS,
    EvaluationResults,
    ReportTable,
    build_tables,
    format_summary,
)

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1d2433; max-width: 62rem; margin: 2rem auto }
html { padding: 0 1rem }
h1 { overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 1.6rem 0 .4rem }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(18rem, 1fr)); gap: 0 2rem }
.scroll { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .8rem; border-bottom: 1px solid #d9dee8; text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
svg text { font-size: 12px; fill: currentColor } rect { fill: #a9b4c8 } rect.blend { fill: #1f8a70 }
line { stroke: #1d2433; stroke-width: 1.5 }
"""
# Bar chart geometry, in SVG user units.
_CHART_WIDTH = 300
_LABEL_WIDTH = 92
_MAX_BAR_WIDTH = 160
_ROW_HEIGHT = 24
_BAR_HEIGHT = 16
_TEXT_BASELINE_OFFSET = 4
_VALUE_LABEL_MARGIN = 5


def render_html_report(results: EvaluationResults, source_name: str) -> str:
    """Return an HTML document with a chart per metric and the tables of `results`, titled `source_name`."""
    charts = "".join(_render_bar_chart(results, metric) for metric in METRIC_LABELS)
    tables = "".join(map(_render_table, build_tables(results)))
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>freshrec: {escape(source_name)}</title><style>{_STYLE}</style>"
        f"<h1>Accuracy on {escape(source_name)}</h1><p>{escape(format_summary(results))}</p>"
        f'<div class="plots">{charts}</div>{tables}</html>'
    )


def _render_bar_chart(results: EvaluationResults, metric: str) -> str:
    """Return an SVG chart of `metric`, with a bar and a confidence interval for each ranker."""
    estimates = {ranker_name: metrics[metric] for ranker_name, metrics in results["rankers"].items()}
    max_upper_bound = max(estimate["high"] for estimate in estimates.values())
    scale = _MAX_BAR_WIDTH / (max_upper_bound or 1)
    bars = []
    for row_index, (ranker_name, estimate) in enumerate(estimates.items()):
        value = estimate["value"]
        low_x = _LABEL_WIDTH + estimate["low"] * scale
        high_x = _LABEL_WIDTH + estimate["high"] * scale
        centre_y = row_index * _ROW_HEIGHT + _ROW_HEIGHT // 2
        text_y = centre_y + _TEXT_BASELINE_OFFSET
        value_label = f"{value:,.0f}" if metric == "hits" else f"{value:.3f}"
        bars.append(
            f'<text y="{text_y}">{ranker_name}</text>'
            f'<rect class="{ranker_name}" x="{_LABEL_WIDTH}" y="{centre_y - _BAR_HEIGHT // 2}" '
            f'width="{value * scale:.1f}" height="{_BAR_HEIGHT}"/>'
            f'<line x1="{low_x:.1f}" x2="{high_x:.1f}" y1="{centre_y}" y2="{centre_y}"/>'
            f'<text x="{high_x + _VALUE_LABEL_MARGIN:.1f}" y="{text_y}">{value_label}</text>'
        )
    title = METRIC_LABELS[metric]
    chart_height = len(estimates) * _ROW_HEIGHT
    attributes = f'viewBox="0 0 {_CHART_WIDTH} {chart_height}" role="img" aria-label="{title} by ranker"'
    return f"<section><h2>{title}</h2><svg {attributes}>{''.join(bars)}</svg></section>"


def _render_table(table: ReportTable) -> str:
    rows = _render_row(table.header, "th") + "".join(_render_row(cells, "td") for cells in table.rows)
    return f'<h2>{escape(table.title)}</h2><div class="scroll"><table>{rows}</table></div>'


def _render_row(cells: list[str], cell_tag: str) -> str:
    elements = "".join(f"<{cell_tag}>{escape(cell)}</{cell_tag}>" for cell in cells)
    return f"<tr>{elements}</tr>"
