"""Configures logging to standard error: bare messages for commands, timestamped text or JSON for services."""

import logging
import sys
from collections.abc import Callable
from datetime import UTC, datetime

import orjson

from freshrec.console.terminal import escape_control_characters

_FIRST_PARTY_PACKAGES = ("freshrec", "streams", "store", "recommender")
_MIN_REPEAT_INTERVAL_SECONDS = 10.0


class _StandardErrorHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Resolve `sys.stderr` on each call: the progress display replaces it to print lines above the bars.
        print(self.format(record), file=sys.stderr, flush=True)


class _TextFormatter(logging.Formatter):
    """Formats a record as its time, level and message, followed by any traceback."""

    def format(self, record: logging.LogRecord) -> str:
        line = f"{_format_time(record)} {record.levelname} {escape_control_characters(record.getMessage())}"
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class _JsonFormatter(logging.Formatter):
    """Formats a record as a JSON object. A first-party record's dict argument adds or overrides fields."""

    def format(self, record: logging.LogRecord) -> str:
        extra_fields = record.args if _is_first_party(record) and isinstance(record.args, dict) else {}
        fields = {
            "time": _format_time(record),
            "level": record.levelname.lower(),
            "event": "library",
            "message": record.getMessage(),
            "logger": record.name,
            **extra_fields,
        }
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        return orjson.dumps(fields, default=str).decode()


class _LibraryFilter(logging.Filter):
    """Drops third-party records until `has_started` returns True, and then rate-limits each call site.

    During startup, freshrec reports a failure itself in one line. Afterwards, client libraries repeat the
    same error for as long as a server is unreachable.
    """

    def __init__(self, has_started: Callable[[], bool]) -> None:
        super().__init__()
        self._has_started = has_started
        self._suppressed_until: dict[tuple[str, int], float] = {}  # call site -> Unix seconds

    def filter(self, record: logging.LogRecord) -> bool:
        if _is_first_party(record):
            return True
        if not self._has_started():
            return False
        # aiokafka logs this transient state as an error for the first consumer group on a new broker.
        if "CoordinatorNotAvailable" in record.getMessage():
            return False
        call_site = (record.pathname, record.lineno)
        if record.created < self._suppressed_until.get(call_site, 0):
            return False
        self._suppressed_until[call_site] = record.created + _MIN_REPEAT_INTERVAL_SECONDS
        return True


def configure_cli_logging() -> None:
    """Log bare messages: first-party records from INFO, and third-party records from CRITICAL."""
    _install_handler(_StandardErrorHandler(), logging.Formatter("%(message)s"), logging.CRITICAL)


def configure_service_logging(log_format: str, has_started: Callable[[], bool]) -> None:
    """Log in `log_format`, where "auto" means JSON unless standard error is a TTY.

    Third-party errors are logged once `has_started` returns True.
    """
    handler = _StandardErrorHandler()
    handler.addFilter(_LibraryFilter(has_started))
    use_json = log_format == "json" or (log_format == "auto" and not sys.stderr.isatty())
    _install_handler(handler, _JsonFormatter() if use_json else _TextFormatter(), logging.ERROR)


def _install_handler(handler: logging.Handler, formatter: logging.Formatter, library_level: int) -> None:
    handler.setFormatter(formatter)
    logging.basicConfig(level=library_level, handlers=[handler], force=True)
    for package in _FIRST_PARTY_PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)


def _is_first_party(record: logging.LogRecord) -> bool:
    return record.name.partition(".")[0] in _FIRST_PARTY_PACKAGES


def _format_time(record: logging.LogRecord) -> str:
    created_at = datetime.fromtimestamp(record.created, UTC)
    return created_at.isoformat(timespec="milliseconds").replace("+00:00", "Z")
