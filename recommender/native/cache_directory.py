"""Selects the directory in which compiled kernels and downloaded programs are cached."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs


def find_cache_directory(name: str, root: Path | None = None) -> Path:
    """Return the directory for the cache entry `name`, without creating it.

    It is under `root`, by default the user's cache directory, if it exists there or can be created there.
    Otherwise it is under a private temporary directory, and failing that it is not writable.
    """
    preferred_directory = (root or _get_user_cache_root()) / name
    if not os.access(preferred_directory, os.R_OK | os.X_OK) and not _can_create_directory(
        preferred_directory
    ):
        with suppress(OSError):
            return _create_temporary_root() / name
    return preferred_directory


def _get_user_cache_root() -> Path:
    with suppress(RuntimeError):  # A UID with neither HOME nor a passwd entry has no home directory.
        root = platformdirs.user_cache_path("freshrec")
        if root.is_absolute():
            return root
    return Path("/nonexistent/freshrec")


def _can_create_directory(directory: Path) -> bool:
    ancestor = next(path for path in directory.parents if os.access(path, os.F_OK))
    return ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)


def _create_temporary_root() -> Path:
    """Return a per-UID directory. It holds executable code, so raise PermissionError unless it is private."""
    root = Path(tempfile.gettempdir()) / f"freshrec-cache-{os.getuid()}"
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{root} is not a private directory of UID {os.getuid()}")
    return root
