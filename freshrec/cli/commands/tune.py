"""`freshrec tune`: search for the best model settings, and write them to a config file."""

import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import orjson
import typer

from freshrec.cli.options import (
    MODEL_SETTINGS,
    READER_SETTINGS,
    ItemsFileOption,
    PurchaseFilesArgument,
    with_settings,
)
from freshrec.console.terminal import add_progress_bar, get_progress_display
from freshrec.errors import InputError
from freshrec.settings.app import DEFAULT_CONFIG_FILE, AppSettings
from recommender.settings import Settings

if TYPE_CHECKING:
    from recommender.evaluation.tuning import TuningResult


@with_settings(*READER_SETTINGS, "top", "repeats")
def tune(
    settings: AppSettings,
    files: PurchaseFilesArgument,
    items: ItemsFileOption = None,
    seconds: Annotated[float, typer.Option(min=1, metavar="N", help="Time budget for the search.")] = 120,
    output: Annotated[
        Path, typer.Option(metavar="FILE", help="Where to write the settings.")
    ] = DEFAULT_CONFIG_FILE,
) -> None:
    """Find the best settings and write them as a config file.

    Tries time groups, tables, similarities and neighbours on the first 80% of the file, so that
    `evaluate` stays a fair test. Also shows how much purchase time and launch time each contribute.
    """
    from freshrec.readers.loader import load_history

    if not output.parent.is_dir():
        raise InputError(f"There is no directory {output.parent}. Make it, or change --output.")
    if output.exists() and not _has_valid_checksum(output.read_text(errors="replace")):
        raise InputError(f"{output} has contents of your own. Write to another file with --output.")
    with get_progress_display():
        history = load_history(settings, files, items)
        # Imported after loading, so that an invalid file is reported without this delay.
        from recommender.evaluation.tuning import tune_settings
        from streams.pipeline.warm_up import warm_up_kernels

        warm_up_kernels("paper", "blend")  # Compilation must not count against the time budget.
        base_settings = Settings(top=settings.top, repeats=settings.repeats, new_for=settings.new_for)
        result = tune_settings(history, base_settings, seconds, add_progress_bar("Tuning"))
    # The JSON form of these values is also valid TOML.
    toml_values = {name: orjson.dumps(getattr(result.settings, name)).decode() for name in MODEL_SETTINGS}
    toml_text = "".join(f"{name} = {value}\n" for name, value in toml_values.items())
    output.write_text(_add_checksum_header(toml_text))
    _print_result(result, toml_values, output)


def _print_result(result: TuningResult, toml_values: dict[str, str], output_path: Path) -> None:
    from freshrec.reports.results import ReportTable
    from freshrec.reports.terminal import print_tables

    # Scores named "tuned, ..." are ablations, which leave out purchase time, launch time or both.
    ablation_scores = {name: ndcg for name, ndcg in result.split_ndcg.items() if name.startswith("tuned, ")}
    split_scores = {name: ndcg for name, ndcg in result.split_ndcg.items() if name not in ablation_scores}
    ablation_scores["tuned, both"] = split_scores["paper, tuned"]
    split_rows = _format_score_rows(split_scores, baseline=split_scores["pure"])
    ablation_rows = _format_score_rows(ablation_scores, baseline=ablation_scores["tuned, neither"])
    replay_rows = _format_score_rows(result.replay_ndcg, baseline=next(iter(result.replay_ndcg.values()), 0))
    setting_rows = [[name, value] for name, value in toml_values.items()]
    tables = [
        ReportTable("The paper's method (split)", ["", "NDCG", "Over pure"], split_rows),
        ReportTable("What each time adds", ["", "NDCG", "Over neither"], ablation_rows),
        ReportTable("Rankers (replay)", ["", "NDCG", "Over the first"], replay_rows),
        ReportTable(f"Written to {output_path}", ["Setting", "Value"], setting_rows),
    ]
    summary = f"Tried {result.trial_count} rating functions on the first 80% of the file."
    print_tables(summary, [table for table in tables if table.rows])


def _format_score_rows(scores: dict[str, float], baseline: float) -> list[list[str]]:
    """Return a row for each of `scores`: its name, its value and its relative gain over `baseline`."""
    return [
        [name, f"{score:.4f}", f"{score / baseline - 1:+.0%}" if baseline else "n/a"]
        for name, score in scores.items()
    ]


def _add_checksum_header(body: str) -> str:
    return f"# Written by `freshrec tune`, checksum {zlib.crc32(body.encode()):08x}.\n{body}"


def _has_valid_checksum(text: str) -> bool:
    """Return True if `text` is unedited output of `tune`, which is safe to overwrite."""
    _, _, body = text.partition("\n")
    return text == _add_checksum_header(body)
