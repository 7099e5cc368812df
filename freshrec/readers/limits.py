"""The limits on input files, which keep a small or malformed file from exhausting memory."""

from freshrec.errors import InputError

MAX_ROW_BYTES = 8_000_000
MAX_COLUMNS = 16_384  # as in Excel
_BASE_DECODED_BYTES = 128_000_000
_MAX_EXPANSION_RATIO = 100  # Ordinary exports expand 5 to 20 times.


def compute_max_decoded_bytes(file_bytes: int) -> int:
    """Return the size to which `file_bytes` of compressed input may expand, if it is decoded in memory."""
    return _BASE_DECODED_BYTES + _MAX_EXPANSION_RATIO * file_bytes


def check_decoded_size(name: str, decoded_bytes: int, file_bytes: int) -> None:
    """Raise `InputError` if `decoded_bytes` exceeds the limit for the file `name`, of size `file_bytes`."""
    max_bytes = compute_max_decoded_bytes(file_bytes)
    if decoded_bytes > max_bytes:
        raise InputError(
            f"{name} expands to {decoded_bytes:,} bytes, over the limit of {max_bytes:,} for a file of "
            f"{file_bytes:,} bytes. Save it as CSV, which is streamed."
        )


def check_column_count(name: str, column_count: int) -> None:
    """Raise `InputError` if `column_count`, of the table `name`, exceeds MAX_COLUMNS."""
    if column_count > MAX_COLUMNS:
        raise InputError(f"{name} has over {MAX_COLUMNS:,} columns, which is the limit. Remove unused ones.")


def build_row_size_error(name: str, line_number: int) -> InputError:
    """Return the error for a row of over MAX_ROW_BYTES at `line_number` of the table `name`."""
    return InputError(
        f"{name} has a row of over {MAX_ROW_BYTES:,} bytes, which is the limit, at line {line_number}. "
        "Each row must hold one record."
    )
