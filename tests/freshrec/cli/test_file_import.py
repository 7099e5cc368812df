"""Commands that import a shop's export files, where the result depends on more than one file."""

import json
from pathlib import Path

from tests.support.commands import PURCHASES_HEADER, run_freshrec, write_csv
from tests.support.pipeline_harness import DAY, T0


def test_later_export_cancels_only_refunded_order():
    """The earlier purchase of the same item remains."""
    for order_status in ("paid", "refunded"):
        rows = [("A", "x", T0 - 40 * DAY, "paid"), ("A", "x", T0, order_status)]
        path = write_csv(Path("orders.csv"), "customer,sku,order date,status", rows)
        run_freshrec("run", path, "--data-dir", "state", "--ranker", "paper")
    user_state = json.loads(run_freshrec("inspect", "A", "--json", "--data-dir", "state").stdout)
    assert user_state["ratings"] == {"x": 2.0}


def test_unmatched_item_ids_are_reported():
    purchases_file = write_csv(Path("p.csv"), PURCHASES_HEADER, [("A", 11, T0)])
    items_file = write_csv(Path("i.csv"), "ID,SKU,Name", [(11, "MUG", "Mug")])
    arguments = ("send", "--dry-run", purchases_file, "--items", items_file)
    assert "--items-id-column" in run_freshrec(*arguments).stdout
    assert "Nobody" not in run_freshrec(*arguments, "--items-id-column", "ID").stdout


def test_rows_beyond_retention_are_reported():
    """The first file's old row expires during its own import, and the second file's rows on arrival."""
    arguments = ("--data-dir", "state", "--ranker", "paper", "--retention", 30)
    mixed_file = write_csv(Path("a.csv"), PURCHASES_HEADER, [("A", "x", T0 - 40 * DAY), ("A", "y", T0)])
    old_file = write_csv(Path("b.csv"), PURCHASES_HEADER, [(user, "x", T0 - 90 * DAY) for user in range(3)])
    assert "Dropped 1 of" in run_freshrec("run", mixed_file, *arguments).stderr

    summary = " ".join(run_freshrec("run", old_file, *arguments).stderr.split())
    assert "Used" not in summary
    assert (
        "Dropped 3 of their purchases and refunds: `retention` keeps only those after 2023-10-15T22"
        in summary
    )
    status = json.loads(run_freshrec("status", "--json", "--data-dir", "state").stdout)
    assert status["records"]["expired"] == 4
