"""Take snapshots of a format 1 store. The generator records them, and the tests compare them."""

import json
import shutil
from pathlib import Path
from urllib.parse import quote

from tests.release.store_internals import load_store
from tests.support.commands import run_freshrec
from tests.support.http_client import run_server

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")
SOURCES = ("data_directory", "export")


def take_snapshots(source, work_directory, inputs):
    """Open a copy of `source`, and return its state at three stages.

    `opened`: before any pipeline has run. `recovered`: after `run` has saved the log with the stored
    settings. `paper`: after `run --serve --ranker paper` has received `inputs["late_events"]`.
    """
    data_directory = work_directory / "state"
    if source == "export":
        run_freshrec("restore", FIXTURE_DIRECTORY / "export.jsonl.gz", "--data-dir", data_directory)
    else:
        shutil.copytree(FIXTURE_DIRECTORY / "data_directory", data_directory)

    def take_snapshot():
        status = json.loads(run_freshrec("status", "--json", "--data-dir", data_directory).stdout)
        return {"status": status} | load_store(data_directory, inputs["user_ids"], inputs["partitions"])

    opened = take_snapshot()
    inspection = run_freshrec("inspect", inputs["inspected_user_id"], "--json", "--data-dir", data_directory)
    opened["inspect_output"] = json.loads(inspection.stdout)

    # The clock and notification caps would otherwise follow the wall clock.
    flags = ["--at", inputs["clock"], "--no-notify"]
    flags += ["--data-dir", data_directory, "--config", FIXTURE_DIRECTORY / "settings.toml"]
    run_freshrec("run", *flags)
    recovered = take_snapshot()

    with run_server(work_directory, *flags, "--ranker", "paper") as client:
        client.fetch_body("/v1/purchases", inputs["late_events"])
        paths = [f"/v1/users/{quote(user_id, safe='')}/recommendations" for user_id in inputs["user_ids"]]
        paths += [f"/v1/users/unknown/recommendations?{query}" for query in inputs["queries"]]
        responses = {path: client.fetch_body(path) for path in paths}
    return {"opened": opened, "recovered": recovered, "paper": take_snapshot() | {"responses": responses}}
