"""The warm-up compiles every kernel before a pipeline starts. Unchecked kernels depend on this."""

import subprocess
import sys

from tests.support import REPOSITORY_ROOT


def run_kernel_usage(ranker):
    """Return the number of compile events during warm-up, and the printed list of kernels compiled later."""
    # A new process is needed, because other tests have already called kernels in this one.
    command = [sys.executable, "-m", "tests.support.kernel_usage", ranker]
    output = subprocess.check_output(command, text=True, cwd=REPOSITORY_ROOT)
    event_count, late_kernels = output.split(maxsplit=1)
    return int(event_count), late_kernels


def test_warm_up_is_complete_and_cached(ranker):
    """No call after the warm-up compiles a kernel, and a second process compiles nothing at all."""
    _, late_kernels = run_kernel_usage(ranker)
    assert late_kernels == "[]\n"
    assert run_kernel_usage(ranker) == (0, "[]\n")
