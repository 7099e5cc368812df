"""The entry point of the freshrec command: registers the subcommands and reports their errors."""

import gc
import sys
from importlib.metadata import version as get_installed_version
from typing import Annotated

import typer

from freshrec.cli.commands import (
    backup,
    demo,
    evaluate,
    health,
    inspect,
    recommend,
    run,
    schema,
    send,
    status,
    tail,
    tune,
    worker,
)
from freshrec.console.log_setup import configure_cli_logging
from freshrec.console.terminal import escape_control_characters
from freshrec.errors import InputError
from recommender.evaluation.errors import TooLittleDataError
from store.errors import StoreError
from streams.common.errors import BrokerError

_GC_THRESHOLD = 100_000

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    demo.demo,
    recommend.recommend,
    evaluate.evaluate,
    tune.tune,
    run.run,
    worker.worker,
    send.send,
    tail.tail,
    inspect.inspect,
    status.status,
    health.health,
    backup.export,
    backup.restore,
    schema.schema,
):
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(get_installed_version("freshrec"))
        raise typer.Exit


@app.callback()
def _initialize(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A streaming recommender: purchases and launches in, fresh top-10 lists out.

    Start with `freshrec demo`. Settings come from flags, then FRESHREC_* variables, then freshrec.toml.
    """
    configure_cli_logging()


def main() -> None:
    """Run the command in `sys.argv`. An expected error exits with status 1 and a one-line message."""
    # A batch allocates many acyclic objects, which the default threshold would traverse repeatedly.
    gc.set_threshold(_GC_THRESHOLD)
    try:
        app(prog_name="freshrec")
    except (InputError, StoreError, BrokerError) as error:
        sys.exit(f"freshrec: {escape_control_characters(str(error))}")
    except TooLittleDataError as error:
        sys.exit(f"freshrec: There is too little history to test on: {error}.")
    except OSError as error:
        subject = f" {error.filename}. Check the path" if error.filename else " a file"
        sys.exit(f"freshrec: Cannot use{escape_control_characters(subject)}: {error.strerror or error}.")
