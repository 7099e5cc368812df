"""The freshrec command in a subprocess: help, errors, pipes and the data directory."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import REPOSITORY_ROOT
from tests.support.cluster import TOPIC_ROLES
from tests.support.commands import (
    COMMAND,
    PURCHASES_HEADER,
    collect_lists,
    parse_json_lines,
    run_freshrec,
    wait_until_true,
    write_csv,
)
from tests.support.pipeline_harness import DAY, T0, get_item_ids, make_erasure, make_purchase
from tools.processes import find_free_port


@pytest.fixture
def purchases_file():
    rows = [("A", "x", T0), ("B", "x", T0), ("B", "y", T0), ("B", "later", T0 + DAY)]
    return write_csv(Path("p.csv"), PURCHASES_HEADER, rows)


@pytest.fixture
def run_process():
    """A `freshrec run - --data-dir state` process that has published a list for A's purchase of x."""
    command = [*COMMAND, "run", "-", "--data-dir", "state"]
    with subprocess.Popen(
        command, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        print(json.dumps(make_purchase("A", "x")), file=process.stdin, flush=True)
        assert json.loads(process.stdout.readline())["user_id"] == "A"
        yield process
        process.kill()


def test_help_lists_commands_without_heavy_imports():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    for command in ("demo", "run", "worker", "send", "tail", "inspect", "recommend"):
        assert f"\n  {command} " in result.stdout
    imported_modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"numba", "faust", "redis", "aiokafka", "polars", "aiohttp"}


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("run missing.csv", "missing.csv"),
        ("recommend p.csv --items missing.csv", "missing.csv"),
        ("recommend p.csv --top 0", "--top"),
        ("recommend p.csv --at tomorrow", "not a time"),
        ("recommend p.csv --launch-boundaries 30", "table of 2 rows"),
        ("worker --items-topic freshrec.purchases", "a topic of their own"),
        ("inspect A --redis {redis}?foo=1", "option"),
        ("status --redis {redis}?decode_responses=true", "option"),
        ("worker --kafka nowhere", "HOST:PORT"),
        ("worker --kafka me:hunter2@{closed}", "--kafka-username"),
        ("worker --redis redis://:hunter2@{closed} --kafka {closed}", "Cannot reach Redis at {closed}"),
        ("worker --redis redis://:hunter2@127.0.0.1:port", "--redis"),
        ("worker --redis {redis} --kafka {closed}", "Cannot reach Kafka at {closed}"),
        ("send p.csv --kafka {closed}", "Cannot reach Kafka"),
        ("tail --kafka {closed}", "Cannot reach Kafka"),
        ("inspect A --redis {redis} --prefix never-used", "holds no store"),
        ("inspect A --data-dir nothing", "holds no freshrec data"),
    ],
)
@pytest.mark.usefixtures("purchases_file")
def test_error_is_one_line_with_cause(redis_url, arguments, expected_error):
    """The line never contains a password."""
    addresses = {"closed": f"127.0.0.1:{find_free_port()}", "redis": redis_url}
    result = run_freshrec(*arguments.format(**addresses).split(), status=1)
    (line,) = result.stderr.splitlines()
    assert expected_error.format(**addresses) in line
    assert "hunter2" not in line
    assert result.stdout == ""


@pytest.mark.parametrize("command", ["recommend", "run"])
def test_at_flag_excludes_later_purchases(purchases_file, command):
    assert get_item_ids(collect_lists(command, purchases_file)["A"]) == ["later", "y"]
    assert get_item_ids(collect_lists(command, purchases_file, "--at", T0)["A"]) == ["y"]


def test_run_and_recommend_accept_near_future_times():
    """An export in a time zone ahead of UTC has such times."""
    future_time = int(time.time()) + 7200
    rows = [("A", "x", future_time - 9000), ("B", "x", future_time), ("B", "y", future_time)]
    path = write_csv(Path("p.csv"), PURCHASES_HEADER, rows)
    for command in ("run", "recommend"):
        assert get_item_ids(collect_lists(command, path)["A"]) == ["y"]


def test_recommend_reads_stdin_for_selected_users(purchases_file):
    result = run_freshrec("recommend", "-", "--user", "B", "--user", "new", input=purchases_file.read_text())
    lists = [(message["user_id"], get_item_ids(message)) for message in parse_json_lines(result.stdout)]
    assert lists == [("B", []), ("new", ["x", "later", "y"])]


def test_run_processes_stdin_until_eof(run_process):
    """Meanwhile its data directory can be inspected, but is locked against a second `run`."""
    assert "3.3  x" in run_freshrec("inspect", "A", "--data-dir", "state").stdout
    assert "Another freshrec is using" in run_freshrec("run", "--data-dir", "state", status=1).stderr
    stdout, stderr = run_process.communicate(f"oops\n{json.dumps(make_erasure('A', T0))}\n", timeout=60)
    assert [(message["user_id"], message["erased"]) for message in parse_json_lines(stdout)] == [("A", True)]
    assert "(not JSON). standard input line 2: JSON is malformed" in stderr
    assert run_process.returncode == 0


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_embedded_redis_exits_with_parent(run_process, signal_number):
    """Its private socket directory is deleted, and its data is kept."""
    socket_directory = Path("state/redis.sock").resolve().parent
    assert socket_directory.stat().st_mode & 0o077 == 0
    run_process.send_signal(signal_number)
    run_process.wait(30)
    wait_until_true(lambda: not socket_directory.exists())
    assert "Traceback" not in run_process.stderr.read()
    user_state = json.loads(run_freshrec("inspect", "A", "--data-dir", "state", "--json").stdout)
    assert user_state["ratings"] == {"x": 3.3}


def test_run_leaves_working_directory_unchanged(purchases_file):
    run_freshrec("run", purchases_file)
    assert list(Path().iterdir()) == [purchases_file]


@pytest.mark.parametrize("command", ["recommend", "run"])
def test_broken_pipe_exits_without_error_message(purchases_file, command):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    result = subprocess.run(
        [*COMMAND, command, purchases_file], stdout=write_descriptor, stderr=subprocess.PIPE, timeout=60
    )
    os.close(write_descriptor)
    assert result.returncode == 1
    assert all(line.startswith((b"p.csv: user from", b"Used 4 of")) for line in result.stderr.splitlines())


def test_demo_publishes_lists_from_generated_data():
    output = run_freshrec("demo", "--seconds", 1).stdout
    list_count = int(output.partition(" lists out")[0].split()[-1].replace(",", ""))
    assert "generated" in output
    assert list_count >= 1900
    assert " 0 rejected" in output
    assert "dashboard is at http://127.0.0.1:" in output


@pytest.mark.parametrize("name", [*TOPIC_ROLES, "asyncapi", "openapi"])
def test_schema_matches_committed_specification(name):
    committed = (REPOSITORY_ROOT / "docs/specs" / f"{name}.json").read_text()
    assert committed == run_freshrec("schema", name).stdout, "run: make specs"
