"""The current code reads the data directory and the export that release 0.1.0 wrote."""

import json
import os

import pytest

from tests.release.comparison import assert_superset
from tests.release.snapshots import FIXTURE_DIRECTORY, SOURCES, take_snapshots

EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text(encoding="utf-8"))
STAGES = ("opened", "recovered", "paper")
# Release 0.1.0 listed this item for a user who had returned it.
RETURNING_USER_ID = "user-4"
RETURNED_ITEM_ID = "live"


def exclude_returned_item(actual, expected):
    """Return the list `actual` without its last item, and the list `expected` without the returned one."""
    assert RETURNED_ITEM_ID not in [item["item_id"] for item in actual["items"]]
    expected_items = [item for item in expected["items"] if item["item_id"] != RETURNED_ITEM_ID]
    return actual | {"items": actual["items"][:-1]}, expected | {"items": expected_items}


@pytest.fixture(scope="module", params=SOURCES)
def snapshots(request, tmp_path_factory):
    work_directory = tmp_path_factory.mktemp(request.param)
    with pytest.MonkeyPatch.context() as monkeypatch:
        # The function-scoped fixture that isolates settings has not run yet.
        monkeypatch.chdir(work_directory)
        for name in [name for name in os.environ if name.startswith("FRESHREC_")]:
            monkeypatch.delenv(name)
        return take_snapshots(request.param, work_directory, EXPECTED["inputs"])


@pytest.mark.parametrize("stage", STAGES)
def test_status(snapshots, stage):
    """Covers the settings, the clock, the offsets, and the counts of records, users and erase marks."""
    assert_superset(snapshots[stage]["status"], EXPECTED[stage]["status"])


@pytest.mark.parametrize("stage", STAGES)
def test_purchases_and_refunds(snapshots, stage):
    assert snapshots[stage]["events"] == EXPECTED["paper" if stage == "paper" else "opened"]["events"]


@pytest.mark.parametrize("stage", STAGES)
def test_stored_users(snapshots, stage):
    """Covers ratings, norms, neighbours and stored lists."""
    for user_id, expected in EXPECTED[stage]["inspections"].items():
        actual = snapshots[stage]["inspections"][user_id]
        if stage == "paper" and user_id == RETURNING_USER_ID:
            actual_list, expected_list = exclude_returned_item(actual["list"], expected["list"])
            actual = actual | {"list": actual_list}
            expected = expected | {"list": expected_list}
        assert_superset({user_id: actual}, {user_id: expected})
        if expected:
            assert actual["ratings"] == expected["ratings"], user_id


@pytest.mark.parametrize("field", ["items", "topic_marks"])
def test_preserved_state(snapshots, field):
    for stage in STAGES:
        assert snapshots[stage][field] == EXPECTED["opened"][field], stage


def test_notification_history(snapshots):
    expected = EXPECTED["opened"]["notifications"]
    assert snapshots["opened"]["notifications"] == expected
    for stage in ("recovered", "paper"):  # The erase in the log has now been saved.
        assert snapshots[stage]["notifications"] == expected | {"erased-in-log": []}, stage


def test_weights(snapshots):
    assert snapshots["opened"]["weights"] == EXPECTED["opened"]["weights"]


def test_inspect(snapshots):
    assert_superset(snapshots["opened"]["inspect_output"], EXPECTED["opened"]["inspect_output"])


def test_log_recovery(snapshots):
    inspections = snapshots["recovered"]["inspections"]
    assert inspections["log-only"]["ratings"].keys() == {"item-9", "log-only-item"}
    assert inspections["erased-in-log"] is None


def test_erase_marks(snapshots):
    """The late purchases are at the time of each erase, except that of item-7, which is 1 ms later."""
    events = snapshots["paper"]["events"]
    assert events["erased"] == events["erased-in-log"] == []
    item_ids = {event[0] for event in events["partly-erased"]}
    assert item_ids & {"late", "item-7"} == {"item-7"}


def test_refund_before_purchase(snapshots):
    event_types = [event[2] for event in snapshots["paper"]["events"]["user-2"] if event[0] == "delayed"]
    assert event_types == ["purchase", "refund"]
    assert "delayed" not in snapshots["paper"]["inspections"]["user-2"]["ratings"]


def test_paper_lists(snapshots):
    for path, expected in EXPECTED["paper"]["responses"].items():
        actual = snapshots["paper"]["responses"][path]
        if expected.get("user_id") == RETURNING_USER_ID:
            actual, expected = exclude_returned_item(actual, expected)
        assert_superset({path: actual}, {path: expected})
