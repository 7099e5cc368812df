"""The on-disk cache of compiled kernels: keyed on all sources, and usable while read-only."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

import numba
from numba.core import caching

from recommender.native.cache_directory import find_cache_directory

_log = logging.getLogger(__name__)


@cache
def get_kernel_directory() -> Path:
    """Return the cache directory for this version of the sources, under NUMBA_CACHE_DIR if that is set."""
    # numba detects edits to a kernel's own file only, not to the functions that it calls in other files.
    package_root = Path(str(files("recommender")))
    sources = b"".join(path.read_bytes() for path in sorted(package_root.rglob("*.py")))
    configured_directory = numba.config.CACHE_DIR  # type: ignore[attr-defined]
    root = Path(configured_directory).absolute() / "freshrec" if configured_directory else None
    return find_cache_directory(f"kernels/{hashlib.sha256(sources).hexdigest()[:16]}", root)


class _Locator(caching.UserProvidedCacheLocator):
    """Unlike numba's locators, this one accepts a read-only directory, and ignores the install path."""

    @classmethod
    def from_function(cls, py_func: Callable[..., Any], py_file: str) -> Self:
        locator = cls(py_func, py_file)
        locator._cache_path = str(get_kernel_directory() / py_func.__module__)
        return locator


class _Serializer(caching.CompileResultCacheImpl):
    _locator_classes = [_Locator]  # noqa: RUF012


class KernelCache(caching.FunctionCache):
    """One kernel's cache. A read or write error costs a compilation, and is never raised."""

    _impl_class = _Serializer

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Return the cached code for the signature `sig`, or None if it must be compiled."""
        try:
            overload = super().load_overload(sig, target_context)  # type: ignore[no-untyped-call]
        except Exception:  # Unpickling a damaged file can raise any exception.
            overload = None
            with suppress(OSError):
                self.flush()
        if overload is None:
            _log_compilation()
        return overload

    def save_overload(self, sig: Any, data: Any) -> None:
        """Write the compiled code `data` for the signature `sig`. Log a warning on failure."""
        try:
            super().save_overload(sig, data)  # type: ignore[no-untyped-call]
        except Exception as error:  # Saving also reads the index file, which may still be damaged.
            _log_write_error(getattr(error, "strerror", None) or type(error).__name__)


@cache  # once for each process
def _log_compilation() -> None:
    _log.warning(
        "Compiling kernels, which takes up to a minute. They are cached in %(directory)s.",
        {"event": "compiling", "directory": str(get_kernel_directory())},
    )


@cache  # once for each cause
def _log_write_error(cause: str) -> None:
    _log.warning(
        "Cannot write to the kernel cache (%(cause)s). Set NUMBA_CACHE_DIR to a writable directory.",
        {"event": "kernel_cache_error", "cause": cause},
    )
