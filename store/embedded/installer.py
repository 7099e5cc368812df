"""Find a redis-server executable, and install one from conda-forge if there is none."""

import asyncio
import logging
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from recommender.native.cache_directory import find_cache_directory
from store.errors import StoreError

_log = logging.getLogger(__name__)


def find_redis_server() -> str:
    """Return the path of the redis-server on PATH, or else of a build installed once in the user's cache."""
    if executable := shutil.which("redis-server"):
        return executable
    install_directory = find_cache_directory("redis")
    if not install_directory.exists():
        _install_redis(install_directory)
    return str(install_directory / "bin" / "redis-server")


def _install_redis(install_directory: Path) -> None:
    _log.warning(
        "There is no redis-server on PATH, so conda-forge's is being fetched into %s.", install_directory
    )
    try:
        with ThreadPoolExecutor() as executor:  # The calling thread may already be running an event loop.
            installation = install_conda_package("redis-server >=7", install_directory)
            executor.submit(asyncio.run, installation).result()
    except Exception as error:  # rattler's errors have no narrower base class.
        if not install_directory.exists():  # If it exists, a concurrent process has installed Redis.
            cause = str(error).partition("\n")[0]
            raise StoreError(f"Could not fetch Redis ({cause}). Install redis-server on PATH.") from error


async def install_conda_package(spec: str, install_directory: Path) -> None:
    """Install the conda-forge package that matches `spec` into `install_directory`, by an atomic rename."""
    import rattler

    install_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=install_directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory) / install_directory.name
        # rattler's default cache is in the user's home directory, which may be read-only.
        download_directory = Path(temporary_directory) / "downloads"
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=download_directory),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, staging_directory, cache_dir=download_directory, show_progress=False)
        staging_directory.rename(install_directory)
