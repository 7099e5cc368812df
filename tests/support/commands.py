"""Run the freshrec command in a subprocess, write its input files and parse its output."""

import csv
import json
import subprocess
import sys
import time

COMMAND = [sys.executable, "-m", "freshrec"]
PURCHASES_HEADER = "user_id,item_id,timestamp"


def run_freshrec(*arguments, status=0, **options):
    """Run freshrec, assert that its exit status is `status`, and return the `CompletedProcess`.

    `options` are passed to `subprocess.run`.
    """
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == status, result.stderr
    return result


def parse_json_lines(text):
    """Return the decoded value of each line of `text`."""
    return [json.loads(line) for line in text.splitlines()]


def select_latest_lists(messages):
    """Return the highest version among each user's list `messages`, by user id."""
    by_version = sorted(messages, key=lambda message: message.get("version", 0))
    return {message["user_id"]: message for message in by_version}


def collect_lists(*arguments, **options):
    """Run freshrec, and return the latest list message that it prints for each user, by user id."""
    output = run_freshrec(*arguments, **options).stdout
    return select_latest_lists(parse_json_lines(output))


def write_csv(path, header, rows):
    """Write the comma-separated `header` and then `rows` to `path`, and return `path`."""
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def write_json_lines(path, records):
    """Write each of `records` to `path` as one line of JSON, and return `path`."""
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def wait_until(check, timeout=60):
    """Retry `check` for up to `timeout` seconds while it raises AssertionError, and return its result."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return check()
        except AssertionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def wait_until_true(predicate, timeout=60):
    """Poll `predicate` until it returns a true value. Raise AssertionError after `timeout` seconds."""

    def check_predicate():
        assert predicate(), f"The predicate is still false after {timeout} s."

    wait_until(check_predicate, timeout)
