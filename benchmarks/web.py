"""Personalised HTTP requests per second, against an empty aiohttp route. It requires wrk."""

import itertools
import json
import random
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.request import urlopen

from benchmarks.logs import PurchaseLog
from benchmarks.results import Result
from benchmarks.servers import run_http_server, wait_until
from benchmarks.timing import measure_interleaved

_LOAD_SECONDS = 5
_HIGH_CONNECTION_COUNT = 64
_LOW_CONNECTION_COUNT = 4
_MIN_RATE_RATIO = 0.33
# The background load of purchases.
_BATCHES_PER_SECOND = 10
_PURCHASES_PER_BATCH = 10
_MAX_LAG_SECONDS = 2

_EMPTY_SERVER_SCRIPT = """
import sys
from aiohttp import web

async def handle_request(request):
    return web.Response()

app = web.Application()
app.add_routes([web.get(path, handle_request) for path in ("/v1/users/{id}/recommendations", "/readyz")])
host, port = sys.argv[-1].split(":")
web.run_app(app, host=host, port=int(port), access_log=None)
"""
# Cycles through the file "paths", then prints requests per second, the p99 in ms, and the failure count.
_WRK_SCRIPT = """
local requests = {}
local index = 0

function init()
  for path in io.lines("paths") do
    requests[#requests + 1] = wrk.format("GET", path)
  end
end

function request()
  index = index % #requests + 1
  return requests[index]
end

function done(summary, latency)
  local errors = summary.errors
  print("RESULT", summary.requests / summary.duration * 1e6, latency:percentile(99) / 1000,
    errors.status + errors.read + errors.write + errors.timeout)
end
"""


class _LoadResult(NamedTuple):
    requests_per_second: float
    p99_ms: float


def measure_requests(log: PurchaseLog, run_count: int) -> Iterator[Result]:
    """Yield each ranker's request rate for the users of `log`, with and without events, and its p99."""
    user_ids = sorted(set(log.user_ids))
    random.Random(0).shuffle(user_ids)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        paths = [f"/v1/users/{user_id}/recommendations\n" for user_id in user_ids]
        (directory / "paths").write_text("".join(paths))
        (directory / "script.lua").write_text(_WRK_SCRIPT)
        for ranker in ("blend", "paper"):
            yield from _measure_ranker(log, ranker, run_count, directory)


def _measure_ranker(log: PurchaseLog, ranker: str, run_count: int, directory: Path) -> Iterator[Result]:
    purchases_path = log.write_csv(directory / "purchases.csv")
    with (
        run_http_server("-m", "freshrec", "run", purchases_path, "--serve", "--ranker", ranker) as server,
        run_http_server("-c", _EMPTY_SERVER_SCRIPT) as empty_server,
    ):
        wait_until(empty_server.is_ready)
        server.wait_until_idle()
        rates = measure_interleaved(
            run_count,
            {
                "between events": lambda: _run_wrk(server.url, directory).requests_per_second,
                "empty route": lambda: _run_wrk(empty_server.url, directory).requests_per_second,
            },
        )
        with _post_purchases_in_background(server.url, log):
            low_concurrency = _run_wrk(server.url, directory, _LOW_CONNECTION_COUNT)
            high_concurrency = _run_wrk(server.url, directory)
    rates["during events"] = high_concurrency.requests_per_second
    for state in ("between events", "during events"):
        label = f"Requests/s {state}, `{ranker}`"
        yield Result(label, log.name, rates[state], rates["empty route"], "empty route", _MIN_RATE_RATIO)
    yield Result(
        f"Their p99 ms, {_HIGH_CONNECTION_COUNT} connections, `{ranker}`",
        log.name,
        high_concurrency.p99_ms,
        low_concurrency.p99_ms,
        f"{_LOW_CONNECTION_COUNT} connections",
    )


def _run_wrk(url: str, directory: Path, connection_count: int = _HIGH_CONNECTION_COUNT) -> _LoadResult:
    """Send requests to `url` over `connection_count` connections, with the script in `directory`."""
    command = ["wrk", "-t1", f"-c{connection_count}", f"-d{_LOAD_SECONDS}s", "-s", "script.lua", url]
    output = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout
    requests_per_second, p99_ms, failure_count = map(float, output.partition("RESULT")[2].split())
    if failure_count:
        raise RuntimeError(f"{failure_count:.0f} requests to {url} failed.")
    return _LoadResult(requests_per_second, p99_ms)


@contextmanager
def _post_purchases_in_background(url: str, log: PurchaseLog) -> Iterator[None]:
    """Post purchases by random users and items of `log` to `url` at a constant rate, until exit."""
    stop_event = threading.Event()
    rng = random.Random(1)

    def post_purchases() -> None:
        start_time = time.monotonic()
        last_timestamp = max(log.times)
        for batch_count in itertools.count(1):
            purchases = [
                {
                    "user_id": rng.choice(log.user_ids),
                    "item_id": rng.choice(log.item_ids),
                    "timestamp": last_timestamp + batch_count,
                }
                for _ in range(_PURCHASES_PER_BATCH)
            ]
            # This runs during the measurement, so another JSON library would change the load.
            urlopen(f"{url}/v1/purchases", json.dumps(purchases).encode()).close()
            next_batch_time = start_time + batch_count / _BATCHES_PER_SECOND
            if stop_event.wait(next_batch_time - time.monotonic()):
                return
            if time.monotonic() > next_batch_time + _MAX_LAG_SECONDS:
                raise RuntimeError(f"Purchases to {url} are over {_MAX_LAG_SECONDS} s behind schedule.")

    with ThreadPoolExecutor() as executor:
        future = executor.submit(post_purchases)
        try:
            yield
        finally:
            stop_event.set()
        future.result()
