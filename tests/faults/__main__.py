"""The entry point of `make faults`, which runs the long fault suite."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from recommender.api.warm_up import warm_up_kernels
from streams.common.settings import StreamSettings
from tests.faults.suite import ALL_FAULTS, plan_faults, run_suite, start_servers


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults")
    parser.add_argument("--faults", type=int, default=80, help=f"{len(ALL_FAULTS)} cover every kind")
    parser.add_argument("--ranker", choices=["paper", "blend"], default="paper")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    work_directory = Path(tempfile.mkdtemp(prefix="freshrec-faults-"))
    print(f"Logs are in {work_directory}, and stay there if the run fails.", file=sys.stderr)
    warm_up_kernels(arguments.ranker, "paper")  # Otherwise each worker would compile them.
    with start_servers(work_directory) as servers:
        report_lines = run_suite(
            servers,
            work_directory,
            plan_faults(arguments.faults, arguments.seed),
            ranker=arguments.ranker,
            seed=arguments.seed,
            session_timeout=StreamSettings().session_timeout,
            on_progress=lambda number, name: print(f"Fault {number}: {name}", file=sys.stderr),
        )
    print(*report_lines, sep="\n")
    shutil.rmtree(work_directory)


if __name__ == "__main__":
    main()
