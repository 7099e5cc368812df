"""Renders report tables in the terminal."""

from rich import box
from rich.console import Console
from rich.table import Column, Table

from freshrec.reports.results import ReportTable


def print_tables(heading: str, tables: list[ReportTable]) -> None:
    """Print `heading` and `tables` to standard output, with every column but the first right-aligned."""
    console = Console(markup=False, highlight=False)
    console.print(heading)
    for title, header, rows in tables:
        columns = [
            Column(name, justify="right" if column_index else "left", overflow="fold")
            for column_index, name in enumerate(header)
        ]
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
        for row in rows:
            table.add_row(*row)
        console.print(f"\n{title}", style="bold")
        console.print(table)
