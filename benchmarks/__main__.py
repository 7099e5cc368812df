"""The speed benchmark suite, which `make bench` runs."""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from benchmarks import incremental, interfaces, large_shop, latency, logs, pipeline, ranking, web
from benchmarks.logs import PurchaseLog, generate_log
from benchmarks.results import TABLE_HEADER, Result, load_results, render_chart, save_results
from benchmarks.servers import Servers
from tools.kafka import create_kafka_server
from tools.redis import create_redis_server

_PARTS = (
    "lists",
    "incremental",
    "pipeline",
    "worst",
    "workers",
    "web",
    "interfaces",
    "files",
    "scale",
    "large",
)
_EXTRA_IN_PROCESS_RUNS = 2  # In-process measurements are short, so they get more runs than `--runs`.
_WORST_CASE_USER_COUNT = 50_000
# Target throughputs, as multiples of a stock Faust agent's.
_PIPELINE_MIN_RATIO = 10
_WORST_CASE_MIN_RATIO = 2


class _Suite:
    """The inputs, and one `run_<part>` method for each of _PARTS."""

    def __init__(self, arguments: argparse.Namespace, servers: Servers) -> None:
        self._servers = servers
        self._run_count = arguments.runs
        self._large_log_size = arguments.largest
        self._input_logs = [logs.read_log(path) for path in arguments.logs] or [generate_log(400_000)]
        self._main_log = self._input_logs[0]
        self._small_log = generate_log(10_000)
        self._held_out_log = generate_log(300_000, logs.HELD_OUT_SEED, logs.HELD_OUT_SHOP)

    @cached_property
    def _large_log(self) -> PurchaseLog:
        return generate_log(self._large_log_size, shape=logs.LARGE_SHOP)

    def run_lists(self) -> Iterator[Result]:
        all_logs = [*self._input_logs, logs.read_grocery_log(), self._small_log, self._held_out_log]
        for measure in (ranking.measure_paper_lists, ranking.measure_blend_lists):
            for log in all_logs:
                yield from measure(log, self._run_count + _EXTRA_IN_PROCESS_RUNS)

    def run_incremental(self) -> Iterator[Result]:
        for log in (self._main_log, self._small_log):
            yield from incremental.compare_with_rtrec(log, self._run_count + _EXTRA_IN_PROCESS_RUNS)

    def run_pipeline(self) -> Iterator[Result]:
        for log in (*self._input_logs, self._small_log, self._held_out_log):
            min_ratio = _PIPELINE_MIN_RATIO if log is self._main_log else None
            yield from pipeline.measure_throughput(self._servers, log, self._run_count, min_ratio)

    def run_worst(self) -> Iterator[Result]:
        log = logs.generate_single_purchase_log(_WORST_CASE_USER_COUNT)
        blend_result, paper_result = pipeline.measure_throughput(
            self._servers, log, self._run_count, _WORST_CASE_MIN_RATIO
        )
        yield blend_result
        yield paper_result
        events_per_second = blend_result.value / 3
        yield from latency.measure_latency(self._servers, events_per_second, self._run_count)

    def run_workers(self) -> Iterator[Result]:
        return pipeline.measure_worker_cpu(self._servers, self._main_log)

    def run_web(self) -> Iterator[Result]:
        return web.measure_requests(self._main_log, self._run_count)

    def run_interfaces(self) -> Iterator[Result]:
        return interfaces.measure_interfaces(self._servers, self._main_log)

    def run_files(self) -> Iterator[Result]:
        return interfaces.measure_file_scaling(self._servers)

    def run_scale(self) -> Iterator[Result]:
        return incremental.measure_scaling(
            self._large_log, generate_log(self._large_log_size // 10, shape=logs.LARGE_SHOP)
        )

    def run_large(self) -> Iterator[Result]:
        return large_shop.measure_restart_and_memory(self._servers, self._large_log)


def main() -> None:
    """Run the selected parts, print and save their results, and chart the saved results of all parts."""
    arguments = _parse_arguments()
    output_directory = arguments.keep
    output_directory.mkdir(parents=True, exist_ok=True)
    print(TABLE_HEADER)
    with (
        tempfile.TemporaryDirectory() as data_directory,
        create_kafka_server(Path(data_directory)) as kafka_address,
        create_redis_server(Path(data_directory)) as redis_url,
    ):
        suite = _Suite(arguments, Servers(kafka_address, redis_url))
        for part in arguments.only:
            results = []
            for result in getattr(suite, f"run_{part}")():
                print(result.format_row(), flush=True)
                results.append(result)
            save_results(results, output_directory / f"{part}.json")

    saved_results = []
    for part in _PARTS:
        path = output_directory / f"{part}.json"
        if path.exists():
            saved_results += load_results(path)
    (output_directory / "speed.svg").write_text(render_chart(saved_results))


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Compares freshrec's speed with its peers', in half an hour. See docs/speed.md.",
    )
    parser.add_argument(
        "logs", nargs="*", type=Path, help="gzipped CSV files of user_id, item_id, Unix seconds"
    )
    parser.add_argument("--only", action="append", choices=_PARTS, help="run this part; may be repeated")
    parser.add_argument("--runs", type=int, default=1, help="runs of each implementation (default: 1)")
    parser.add_argument(
        "--largest", type=int, default=20_000_000, help="purchases in the largest shop (20 million)"
    )
    parser.add_argument(
        "--keep",
        type=Path,
        default=Path(".cache/bench"),
        help="directory for each part's latest results and their chart",
    )
    arguments = parser.parse_args()
    arguments.only = arguments.only or _PARTS
    if "web" in arguments.only and not shutil.which("wrk"):
        parser.error("the web part needs wrk on PATH")
    return arguments


if __name__ == "__main__":
    main()
