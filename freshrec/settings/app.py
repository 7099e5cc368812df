"""The combined settings model, and its loading from flags, environment variables and a TOML file."""

import tomllib
from pathlib import Path
from typing import Any

import orjson
from pydantic import ValidationError, field_validator
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from freshrec.errors import InputError
from freshrec.settings.http import WebSettings
from freshrec.settings.readers import ReadingSettings
from recommender.settings import Settings
from streams.common.settings import StreamSettings

DEFAULT_CONFIG_FILE = Path("freshrec.toml")


class AppSettings(BaseSettings, WebSettings, ReadingSettings, StreamSettings, Settings):
    """Every setting of every command. Create it with `load_settings`."""

    model_config = SettingsConfigDict(env_prefix="FRESHREC_", env_ignore_empty=True, enable_decoding=False)

    @field_validator("purchase_boundaries", "launch_boundaries", "table", mode="before")
    @classmethod
    def _parse_json_array(cls, value: Any) -> Any:
        """Parse the text of a flag or variable. The outer brackets are optional for a flat array."""
        if not isinstance(value, str):
            return value
        try:
            return orjson.loads(value if value.lstrip().startswith("[") else f"[{value}]")
        except ValueError:
            raise ValueError("write numbers as in [30, 60], and a table as in [[1, 2], [2, 3]]") from None


def load_settings(flags: dict[str, Any], file: Path | None) -> AppSettings:
    """Merge `flags`, FRESHREC_* variables and the TOML `file`, in descending order of precedence.

    If `file` is None, freshrec.toml is read if it exists. An unknown or invalid setting raises an
    `InputError` that names its source.
    """
    path = file or DEFAULT_CONFIG_FILE
    file_values = _read_toml(path) if file or path.exists() else {}
    environment_values = EnvSettingsSource(AppSettings)()
    source_labels = {name: f"{name} in {path}" for name in file_values}
    source_labels |= {name: f"FRESHREC_{name.upper()}" for name in environment_values}
    source_labels |= {name: f"--{name.replace('_', '-')}" for name in flags}
    if unknown_names := file_values.keys() - AppSettings.model_fields.keys():
        source_label = source_labels[min(unknown_names)]
        raise InputError(f"There is no setting {source_label}. See: freshrec worker --help")
    try:
        return AppSettings(**(file_values | environment_values | flags))
    except ValidationError as error:
        raise InputError(_format_validation_error(error.errors()[0], source_labels)) from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None


def _format_validation_error(error: ErrorDetails, source_labels: dict[str, str]) -> str:
    """Describe `error` without the invalid value, which may contain a password."""
    message = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:  # A model validator failed, so no single setting is the cause.
        return f"Bad settings: {message}"
    setting_name = str(error["loc"][0])
    return f"Bad setting {source_labels[setting_name]}: {message}"
