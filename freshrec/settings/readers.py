"""The settings of the file readers."""

from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, field_validator

TIME_FORMAT_KEYWORDS = ("day-first", "month-first", "excel")


class ReadingSettings(BaseModel):
    """Overrides for column and time format detection. Field docstrings are the flags' help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    user_column: str | None = None
    """The column of customers, if its name does not say so."""
    item_column: str | None = None
    """The column of products."""
    time_column: str | None = None
    """The column of purchase times."""
    items_id_column: str | None = None
    """The column of products in the --items file."""
    time_format: str | None = None
    """day-first, month-first, excel for day counts, or a pattern such as %d/%m/%Y."""
    timezone: str = "UTC"
    """Of times that have no offset, such as Europe/London."""

    @field_validator("time_format")
    @classmethod
    def _validate_time_format(cls, value: str | None) -> str | None:
        if value is None:
            return None
        if value not in TIME_FORMAT_KEYWORDS and "%" not in value:
            raise ValueError(f"give {', '.join(TIME_FORMAT_KEYWORDS)}, or a pattern such as %d/%m/%Y")
        if "%Z" in value:
            raise ValueError(
                "a zone's name can mean several; write it into the pattern as it is, and give --timezone"
            )
        return value

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, value: str) -> str:
        try:
            return value if value == "UTC" else ZoneInfo(value).key
        except KeyError, ValueError, OSError:
            raise ValueError("give a name such as Europe/London or America/New_York") from None
