"""`freshrec run`: stored settings, and outputs that nothing reads."""

import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path

from tests.support.commands import (
    COMMAND,
    PURCHASES_HEADER,
    collect_lists,
    parse_json_lines,
    run_freshrec,
    wait_until,
    write_csv,
)
from tests.support.http_client import HttpClient
from tests.support.pipeline_harness import DAY, T0, get_item_ids, make_erasure, make_purchase
from tools.processes import find_free_port


def read_status():
    return json.loads(run_freshrec("status", "--json", "--data-dir", "state").stdout)


def create_full_pipe():
    """Return the read and write descriptors of a pipe to which the next write blocks."""
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    with suppress(BlockingIOError):
        while True:
            os.write(write_descriptor, b"\n" * 4096)
    os.set_blocking(write_descriptor, True)
    return read_descriptor, write_descriptor


def test_later_run_keeps_settings_but_not_pin():
    rows = [("A", "x", T0), ("B", "x", T0), ("B", "later", T0 + DAY)]
    path = write_csv(Path("p.csv"), PURCHASES_HEADER, rows)
    flags = ("--ranker", "paper", "--top", 5, "--retention", 365, "--at", T0)
    run_freshrec("run", path, "--data-dir", "state", *flags)

    result = run_freshrec("run", path, "--data-dir", "state")
    assert [line for line in result.stderr.splitlines() if line.startswith("Changed")] == [
        "Changed the stored setting at from 2023-11-14T22:13:20Z to none."
    ]
    lists = {message["user_id"]: get_item_ids(message) for message in parse_json_lines(result.stdout)}
    assert lists["A"] == ["later"]
    expected = {"ranker": "paper", "top": 5, "retention": 365, "at": None}
    assert read_status()["settings"].items() >= expected.items()


def test_unread_outputs_stop_neither_saving_nor_erasure_nor_sigterm():
    """Standard output and standard error are full, and the notifications FIFO has no reader."""
    port = find_free_port()
    os.mkfifo("notifications")
    read_descriptor, write_descriptor = create_full_pipe()
    command = [*COMMAND, "run", "--serve", "--http", str(port), "--data-dir", "state", "--ranker", "paper"]
    command += ["--notifications", "notifications"]
    client = HttpClient(f"http://127.0.0.1:{port}")
    user_ids = [f"u{index}" for index in range(300)]

    def check_ready():
        status = None
        with suppress(ConnectionError):
            status = client.send_request("/readyz").status
        assert status == 200

    def check_saved(user_count):
        status = read_status()
        assert status["sizes"]["users"] == status["sizes"]["lists"] == user_count
        assert any("not being read" in problem for problem in status["problems"])

    with subprocess.Popen(command, stdout=write_descriptor, stderr=write_descriptor) as process:
        try:
            wait_until(check_ready)
            client.fetch_body("/v1/purchases", make_purchase("erased-user", "x"))
            wait_until(lambda: check_saved(1))
            events = [make_purchase(user_id, "x", user_id) for user_id in user_ids]
            client.fetch_body("/v1/purchases", [*events, make_erasure("erased-user", T0)])
            wait_until(lambda: check_saved(len(user_ids)))
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(read_descriptor)
            os.close(write_descriptor)

    for path in Path("state/appendonlydir").iterdir():
        assert b"erased-user" not in path.read_bytes()
    assert collect_lists("run", "--data-dir", "state").keys() == set(user_ids)
    assert read_status()["problems"] == []
