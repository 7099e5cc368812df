"""Options that commands share, and flags generated from `AppSettings` so that each is defined once."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import orjson
import typer

from freshrec.settings.app import AppSettings, load_settings
from freshrec.settings.readers import ReadingSettings
from recommender.notification_settings import NotificationSettings
from recommender.settings import Settings
from streams.common.mapping_settings import MappingSettings

# Groups of setting names, for `with_settings`.
MODEL_SETTINGS = tuple(Settings.model_fields)
MAPPING_SETTINGS = tuple(MappingSettings.model_fields)
READER_SETTINGS = (*ReadingSettings.model_fields, *MAPPING_SETTINGS)
NOTIFICATION_SETTINGS = tuple(NotificationSettings.model_fields)
# Passwords have no flag, because other users can read a process's arguments.
KAFKA_SETTINGS = tuple(
    name for name in AppSettings.model_fields if name.startswith("kafka") and "password" not in name
)
INPUT_TOPIC_SETTINGS = ("prefix", "purchases_topic", "items_topic")
TOPIC_SETTINGS = (
    *INPUT_TOPIC_SETTINGS,
    "recommendations_topic",
    "notifications_topic",
    "rejected_topic",
)

_PURCHASES_HELP = (
    "Order exports or events: CSV, TSV, JSON Lines (each may be gzipped), Parquet or xlsx. - is stdin."
)
_ITEMS_HELP = "Launches and item details, in any of the same formats."
PurchaseFilesArgument = Annotated[
    list[Path], typer.Argument(metavar="FILE...", help=_PURCHASES_HELP, show_default=False)
]
ItemsFileOption = Annotated[Path | None, typer.Option("--items", metavar="FILE", help=_ITEMS_HELP)]
DataDirOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Use the state of `run`, not --redis.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

_ConfigFileOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Read this instead of freshrec.toml.")
]
_METAVARS = {
    "at": "TIME",
    "kafka": "HOST:PORT",
    "redis": "URL",
    "table": "JSON",
    "refresh_period": "SECONDS",
    "new_for": "DAYS",
    **dict.fromkeys(("retention", "notify_gap", "notify_item_gap", "notify_expiry"), "DAYS"),
    **dict.fromkeys(MAPPING_SETTINGS, "JMESPATH"),
    "guest_ids": "ID,...",
    "time_format": "FORMAT",
    "notify_outage": "DAYS",
    **dict.fromkeys(("notify_strength", "notify_item_cap", "notify_total_cap"), "N"),
    "http": "HOST:PORT",
    "scrub_period": "SECONDS",
    "session_timeout": "SECONDS",
    **dict.fromkeys(("kafka_ca_file", "kafka_cert_file", "kafka_key_file"), "FILE"),
}

Command = Callable[..., None]


def with_settings(*setting_names: str) -> Callable[[Command], Command]:
    """Return a decorator that gives a command `--config` and a flag for each of `setting_names`.

    The command receives the loaded `AppSettings` as its first argument.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run_command(config: Path | None, **arguments: Any) -> None:
            flags = {}
            for name in setting_names:
                value = arguments.pop(name)
                if value is not None:
                    flags[name] = value
            command(load_settings(flags, config), **arguments)

        # Typer builds the options from the signature and the annotations, so both are replaced.
        parameters = list(inspect.signature(command).parameters.values())[1:]
        parameters += [_make_parameter(name, _make_option_annotation(name)) for name in setting_names]
        parameters.append(_make_parameter("config", _ConfigFileOption))
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate


def _make_parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _make_option_annotation(setting_name: str) -> Any:
    """Return the Typer annotation of a setting's flag. Values stay text, for pydantic to validate."""
    field = AppSettings.model_fields[setting_name]
    flag = setting_name.replace("_", "-")
    help_text = field.description
    if field.default is not None:
        default = field.default if isinstance(field.default, str) else orjson.dumps(field.default).decode()
        help_text = f"{help_text} Default: {default}"
    if field.annotation in (bool, bool | None):
        return Annotated[bool | None, typer.Option(f"--{flag}/--no-{flag}", help=help_text)]
    metavar = _get_metavar(setting_name, field.annotation)
    return Annotated[str | None, typer.Option(f"--{flag}", metavar=metavar, help=help_text)]


def _get_metavar(setting_name: str, annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    if setting_name in _METAVARS:
        return _METAVARS[setting_name]
    if annotation is int:
        return "N"
    if setting_name.endswith("boundaries"):
        return "DAYS,..."
    return "NAME"
