"""`freshrec evaluate`: measure the rankers' accuracy on a purchase history."""

from pathlib import Path
from typing import Annotated, Literal

import orjson
import typer

from freshrec.cli.options import (
    MODEL_SETTINGS,
    READER_SETTINGS,
    ItemsFileOption,
    JsonOption,
    PurchaseFilesArgument,
    with_settings,
)
from freshrec.console.terminal import add_progress_bar, get_progress_display, print_lines
from freshrec.errors import InputError
from freshrec.settings.app import AppSettings

_PROTOCOL_HELP = "replay scores each basket against the list of that moment; split is the paper's protocol."
# The evaluation chooses the ranker and the similarity itself.
_EVALUATED_SETTINGS = tuple(name for name in MODEL_SETTINGS if name not in ("ranker", "similarity"))


@with_settings(*READER_SETTINGS, *_EVALUATED_SETTINGS)
def evaluate(
    settings: AppSettings,
    files: PurchaseFilesArgument,
    items: ItemsFileOption = None,
    protocol: Annotated[Literal["replay", "split"], typer.Option(help=_PROTOCOL_HELP)] = "replay",
    sample: Annotated[int, typer.Option(min=1, metavar="N", help="Score at most this many lists.")] = 10_000,
    as_json: JsonOption = False,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page with plots.")
    ] = None,
) -> None:
    """Measure each ranker's accuracy on your own history.

    Replays the file through the engine, and tests on its last 20%.
    """
    from freshrec.readers.loader import load_history

    if report and (report.suffix.lower() not in (".html", ".htm") or not report.parent.is_dir()):
        raise InputError(
            f"--report needs a name that ends in .html, in a directory that exists, not {report}."
        )
    with get_progress_display():
        history = load_history(settings, files, items)
        # Imported after loading, so that an invalid file is reported without this delay.
        from freshrec.reports.html import render_html_report
        from freshrec.reports.results import build_tables, evaluate_rankers, format_summary
        from freshrec.reports.terminal import print_tables

        results = evaluate_rankers(history, settings, protocol, sample, add_progress_bar("Evaluating"))
    if as_json:
        print_lines([orjson.dumps(results)])
    else:
        print_tables(format_summary(results), build_tables(results))
    if report:
        file_names = ", ".join(file.name for file in files)
        report.write_text(render_html_report(results, file_names), encoding="utf-8", errors="replace")
