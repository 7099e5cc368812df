"""The time of every command and route on a tiny and a large input, and how file commands scale."""

import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.logs import LARGE_SHOP, PurchaseLog, generate_log
from benchmarks.results import Result
from benchmarks.servers import Servers, run_http_server, run_python, wait_until
from benchmarks.timing import measure_seconds

_REQUESTS_PER_ROUTE = 100
_TINY_ROW_COUNT = 200
_MEDIUM_ROW_COUNT = 500_000
_LARGE_ROW_COUNT = 5_000_000

# The command prints its own peak memory, because a child's `ru_maxrss` starts from this process's size.
_COMMAND_SCRIPT = """
import atexit
from freshrec.cli.main import main

atexit.register(lambda: print(open("/proc/self/status").read()))
main()
"""

type _Timing = tuple[str, float]  # a label that ends with the unit, and a duration


class _CommandCost(NamedTuple):
    seconds: float
    peak_megabytes: float


def measure_interfaces(servers: Servers, log: PurchaseLog) -> Iterator[Result]:
    """Yield the time of each command and route on `log`, with a tiny log as the baseline."""
    tiny_log = generate_log(_TINY_ROW_COUNT)
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as tiny_directory:
        durations = dict(_time_interfaces(servers, log, Path(directory)))
        tiny_durations = dict(_time_interfaces(servers, tiny_log, Path(tiny_directory)))
    for label, duration in durations.items():
        yield Result(label, log.name, duration, tiny_durations[label], tiny_log.name)


def measure_file_scaling(servers: Servers) -> Iterator[Result]:
    """Yield the time and memory of commands on a large file, with one a tenth of its size as the baseline.

    The cost of a tiny file is subtracted from both, so linear growth gives a ratio of 10.
    """
    with tempfile.TemporaryDirectory() as directory:
        large_costs, medium_costs, tiny_costs = [
            _measure_file_costs(servers, row_count, Path(directory))
            for row_count in (_LARGE_ROW_COUNT, _MEDIUM_ROW_COUNT, _TINY_ROW_COUNT)
        ]
    for label, fixed_cost in tiny_costs.items():
        yield Result(
            label,
            f"{_LARGE_ROW_COUNT:,} rows",
            large_costs[label] - fixed_cost,
            medium_costs[label] - fixed_cost,
            f"{_MEDIUM_ROW_COUNT:,} rows",
        )


def _measure_file_costs(servers: Servers, row_count: int, directory: Path) -> dict[str, float]:
    path = generate_log(row_count, shape=LARGE_SHOP).write_csv(directory / "purchases.csv")
    prefix = servers.create_topics()
    send_cost = _measure_command("send", path, "--kafka", servers.kafka_address, "--prefix", prefix)
    recommend_cost = _measure_command("recommend", path, "--user", "u1")
    return {
        "`send`, s": send_cost.seconds,
        "`send`, peak MB": send_cost.peak_megabytes,
        "`recommend --user`, s": recommend_cost.seconds,
        "`recommend --user`, peak MB": recommend_cost.peak_megabytes,
    }


def _time_interfaces(servers: Servers, log: PurchaseLog, directory: Path) -> Iterator[_Timing]:
    """Yield the time of each command and route on `log`. Files are written to `directory`."""
    purchases_path = log.write_csv(directory / "p.csv")
    backup_path = directory / "backup.gz"
    prefix = servers.create_topics()
    kafka_flags = ["--kafka", servers.kafka_address, "--prefix", prefix]
    store_flags = ["--redis", servers.redis_url, "--prefix", prefix]

    yield _time_command("--help")
    yield _time_command("schema asyncapi")
    yield _time_command("recommend", purchases_path)
    yield _time_command("run", purchases_path)
    yield _time_command("evaluate --sample 200", purchases_path)
    yield _time_command("tune --seconds 2", purchases_path)
    yield _time_command("send --dry-run", purchases_path)
    yield _time_command("send", purchases_path, *kafka_flags)
    with run_http_server(*servers.get_worker_arguments(prefix)) as worker:
        worker.wait_until_idle()
        yield _time_command("status", *servers.get_flags(prefix))
        yield _time_command("health", *store_flags)
        yield _time_command("inspect", log.user_ids[0], *store_flags)
        yield _time_command("tail --no-follow", *kafka_flags)
        yield _time_command("export", backup_path, *store_flags)
        yield _time_command(
            "restore", backup_path, "--redis", servers.redis_url, "--prefix", f"{prefix}-copy"
        )
        yield from _time_routes(worker.url, log)
        worker.process.terminate()
        worker.process.wait()
    with run_http_server(*servers.get_worker_arguments(prefix)) as worker:
        yield "`worker` to ready, s", measure_seconds(partial(wait_until, worker.is_ready))


def _time_routes(url: str, log: PurchaseLog) -> Iterator[_Timing]:
    """Yield the median milliseconds of each route of `url`, for random users and items of `log`."""
    bodies_by_path: dict[str, object] = {
        "/v1/users/{user}/recommendations": None,
        "/v1/users/{user}/recommendations?exclude={item}": None,
        "/v1/recommendations": {"item_ids": ["{item}"]},
        "/v1/items/{item}/similar": None,
        "/": None,
        "/dashboard/overview": None,
        "/dashboard/user?id={user}": None,
        "/readyz": None,
        "/metrics": None,
        "/v1/items": {"item_id": "{item}", "title": "Mug"},
        "/v1/purchases": {"user_id": "{user}", "item_id": "{item}", "timestamp": log.times[-1]},
    }
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        for path, body in bodies_by_path.items():
            user_ids = random.choices(log.user_ids, k=_REQUESTS_PER_ROUTE)
            item_ids = random.choices(log.item_ids, k=_REQUESTS_PER_ROUTE)
            durations = [
                measure_seconds(partial(_send_request, connection, path, body, user_id, item_id))
                for user_id, item_id in zip(user_ids, item_ids, strict=True)
            ]
            yield f"`{path}`, ms", 1000 * median(durations)


def _send_request(connection: HTTPConnection, path: str, body: object, user_id: str, item_id: str) -> None:
    """POST `body` to `path`, or GET if it is None, with `user_id` and `item_id` in the placeholders."""
    # Encoding is part of the measured time, so another JSON library would change the results.
    target, content = (
        template.replace("{user}", user_id).replace("{item}", item_id)
        for template in (path, json.dumps(body))
    )
    connection.request("POST" if body else "GET", target, content if body else None)
    with connection.getresponse() as response:
        if response.status != HTTPStatus.OK or not response.read():
            raise RuntimeError(f"{path} returned an error or an empty body (status {response.status}).")


def _time_command(command: str, *arguments: object) -> _Timing:
    """Run `command` with `arguments`, which the label omits."""
    return f"`{command}`, s", _measure_command(*command.split(), *arguments).seconds


def _measure_command(*arguments: object) -> _CommandCost:
    """Run freshrec with `arguments`, and return its elapsed time and peak resident memory."""
    with run_python("-c", _COMMAND_SCRIPT, *arguments) as process:
        outputs: list[bytes] = []
        seconds = measure_seconds(lambda: outputs.append(process.communicate()[0]))
        if process.returncode:
            raise RuntimeError(f"freshrec {arguments[0]} exited with status {process.returncode}.")
    peak_kilobytes = int(outputs[0].rpartition(b"VmHWM:")[2].split()[0])
    return _CommandCost(seconds, peak_kilobytes / 1000)
