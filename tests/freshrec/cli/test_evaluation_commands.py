"""The `evaluate` and `tune` commands."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from recommender import Settings
from tests.support.commands import run_freshrec, write_csv
from tests.support.generated_shops import generate_clustered_purchases
from tests.support.pipeline_harness import DAY, T0

CSV_HEADER = "user_id,item_id,timestamp"
RANKERS = {"pure-cosine", "pure-pearson", "paper-cosine", "paper-pearson", "trending", "blend"}
BROWSER_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--window-size=500,800",
    "--dump-dom",
]
# Replaces the page with [title, visible bar count, table count, whether it fits the window's width].
PROBE_SCRIPT = """<script>
const visibleBars = [...document.querySelectorAll('rect')]
    .filter(bar => bar.getBoundingClientRect().width > 0);
document.body.textContent = JSON.stringify([
    document.querySelector('h1').innerText,
    visibleBars.length,
    document.querySelectorAll('table').length,
    document.documentElement.scrollWidth <= innerWidth,
]);
</script>"""


@pytest.fixture
def orders_path():
    """A CSV file of purchases, whose name must be escaped in HTML."""
    return write_csv(Path("<b>orders.csv"), CSV_HEADER, generate_clustered_purchases(baskets=1500, users=300))


def render_page(page_path, profile_directory):
    """Return the DOM of `page_path` after its scripts have run. Skip the test if there is no browser."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium on PATH to open the report")
    root_flags = ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [
        browser,
        *BROWSER_FLAGS,
        *root_flags,
        f"--user-data-dir={profile_directory}",
        page_path.as_uri(),
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=90, check=True).stdout


def test_evaluate_json_has_confidence_intervals(orders_path):
    """It covers every ranker, and blend has the best delivered NDCG."""
    results = json.loads(run_freshrec("evaluate", orders_path, "--json").stdout)["rankers"]
    assert results.keys() == RANKERS
    for result in results.values():
        for metric in ("hits", "precision", "recall", "ndcg", "coverage"):
            estimate = result[metric]
            assert 0 < estimate["low"] < estimate["value"] < estimate["high"]
        assert result["messages"] > 0
    assert max(RANKERS, key=lambda ranker: results[ranker]["as_delivered"]["ndcg"]["value"]) == "blend"


def test_split_report_renders_tables_and_charts(orders_path, tmp_path):
    """The terminal output has the paper's tables 5 to 7."""
    output = run_freshrec("evaluate", orders_path, "--protocol", "split", "--report", "report.html").stdout
    assert all(f"Table {table_number}" in output for table_number in (5, 6, 7))

    page_path = tmp_path / "probed.html"
    page_path.write_text(Path("report.html").read_text() + PROBE_SCRIPT)
    assert '["Accuracy on &lt;b&gt;orders.csv",30,4,true]' in render_page(page_path, tmp_path / "profile")


def test_tune_writes_settings_file(orders_path):
    """Other commands read the file. A later `tune` replaces it, unless the user has edited it."""
    settings_path = Path("freshrec.toml")
    output = run_freshrec("tune", orders_path, "--seconds", 4).stdout
    assert "purchase time only" in output
    assert "launch time only" in output
    settings = Settings(**tomllib.loads(settings_path.read_text()))
    assert settings != Settings()
    message = json.loads(run_freshrec("recommend", orders_path, "--user", "u1").stdout)
    assert message["ranker"] == settings.ranker

    untuned_ndcg = re.search(r"paper, untuned +(\S+)", output)[1]
    assert untuned_ndcg in run_freshrec("tune", orders_path, "--seconds", 1).stdout

    settings_path.write_text(settings_path.read_text().replace("top = 10", "top = 5 # edited"))
    assert "--output" in run_freshrec("tune", orders_path, status=1).stderr
    assert "top = 5 # edited" in settings_path.read_text()


@pytest.mark.parametrize(
    "arguments", [["evaluate"], ["evaluate", "--protocol", "split"], ["tune"]], ids=" ".join
)
@pytest.mark.parametrize(
    "rows", [[], [("a", "x", T0)], [(f"u{day}", "x", T0 + day * DAY) for day in range(20)]], ids=len
)
def test_short_history_fails_without_traceback(arguments, rows):
    path = write_csv(Path("short.csv"), CSV_HEADER, rows)
    stderr = run_freshrec(*arguments, path, status=1).stderr
    assert "too little history" in stderr.splitlines()[-1]
    assert "Traceback" not in stderr
