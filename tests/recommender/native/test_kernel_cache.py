"""The kernel cache's location, permissions and log lines. Each case compiles one small kernel."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import recommender

_SCRIPT = """
from recommender.structures.vocabulary import CompactVocabulary
from recommender.native.kernel_cache import get_kernel_directory
assert CompactVocabulary().add(["a", "b", "a"]).tolist() == [0, 1, 0]
print(get_kernel_directory())
"""
# Without this capability, file permissions apply to root too.
_UNPRIVILEGED = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []


@pytest.fixture
def run_kernel(tmp_path):
    """Return a function that runs a kernel in a new process, and returns its cache directory and log."""

    def run(**variables):
        (tmp_path / "tmp").mkdir(exist_ok=True)
        defaults = {"PATH": os.environ["PATH"], "HOME": tmp_path / "home", "TMPDIR": tmp_path / "tmp"}
        command = [*_UNPRIVILEGED, sys.executable, "-c", _SCRIPT]
        result = subprocess.run(command, env=defaults | variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return Path(result.stdout.strip()), result.stderr.splitlines()

    return run


def test_numba_cache_dir_loads_when_read_only(run_kernel, tmp_path):
    cache_root = tmp_path / "numba"
    directory, (line,) = run_kernel(NUMBA_CACHE_DIR=cache_root)
    assert line.startswith("Compiling kernels")
    assert directory.is_relative_to(cache_root)
    assert not (tmp_path / "home").exists()

    subprocess.run(["chmod", "-R", "a-w", cache_root], check=True)
    assert run_kernel(NUMBA_CACHE_DIR=cache_root) == (directory, [])


def test_read_only_home_uses_private_temporary_directory(run_kernel, tmp_path):
    (tmp_path / "home").mkdir(mode=0o555)
    directory, (_,) = run_kernel()
    private_root = tmp_path / "tmp" / f"freshrec-cache-{os.getuid()}"
    assert directory.is_relative_to(private_root)
    assert private_root.stat().st_mode & 0o777 == 0o700
    assert run_kernel() == (directory, [])


def test_shared_temporary_directory_is_not_used(run_kernel, tmp_path):
    (tmp_path / "home").mkdir(mode=0o555)
    shared_root = tmp_path / "tmp" / f"freshrec-cache-{os.getuid()}"
    shared_root.mkdir(parents=True)
    shared_root.chmod(0o777)
    _, (_, warning) = run_kernel()
    assert "Set NUMBA_CACHE_DIR" in warning
    assert not any(shared_root.iterdir())


def test_cache_key_covers_every_subpackage(run_kernel, tmp_path):
    installed_directory, _ = run_kernel()
    copy = shutil.copytree(Path(recommender.__file__).parent, tmp_path / "copy" / "recommender")
    assert run_kernel(PYTHONPATH=copy.parent) == (installed_directory, [])

    with (copy / "blend" / "model.py").open("a") as source:
        source.write("# An edit.\n")
    edited_directory, (_,) = run_kernel(PYTHONPATH=copy.parent)
    assert edited_directory != installed_directory


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_truncated_cache_files_are_replaced(run_kernel, pattern):
    directory, _ = run_kernel()
    for path in directory.rglob(pattern):
        path.write_bytes(path.read_bytes()[:20])
    _, (line,) = run_kernel()
    assert line.startswith("Compiling kernels")
    assert run_kernel() == (directory, [])
