"""The dashboard in headless Chromium."""

import shutil
import threading
import time
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.commands import write_json_lines
from tests.support.http_client import run_server
from tests.support.pipeline_harness import DAY, make_launch, make_purchase

MARKUP = '<img src=x onerror="document.title=1">'
READ_TOKEN = "read-token-0123456789"
MULTIPLICATION_SIGN = "\u00d7"

expect.set_options(timeout=20_000)


@pytest.fixture
def page():
    """A page in a new Chromium process."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not executable:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable) as browser:
        yield browser.new_page()


def test_dashboard_renders_live_data_as_text(page, tmp_path):
    """Markup in ids and titles is escaped, the layout fits any width, and no other origin is requested."""
    now = time.time()
    user_id = f"{MARKUP}{'u' * 200}"
    errors = []
    requested_urls = []
    page.on("pageerror", errors.append)
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requested_urls.append(request.url))
    records = [{"user_id": "A", "item_id": "x"}, {"user_id": "A", "item_id": "x", "type": "<b>"}]
    write_json_lines(tmp_path / "p.jsonl", records)

    with run_server(tmp_path, "p.jsonl") as client:
        client.fetch_body(
            "/v1/items", [make_launch("old", now - 90 * DAY), {"item_id": "y", "title": MARKUP * 9}]
        )
        purchases = [make_purchase(user_id, "old", at=now - 40 * DAY), make_purchase("B", "x", "y", at=now)]
        client.fetch_body("/v1/purchases", purchases)
        page.goto(client.url)
        expect(page.locator("#state")).to_have_text("Live")

        client.fetch_body("/v1/purchases", make_purchase(user_id, "x", at=now))
        client.fetch_body("/v1/purchases", make_purchase("newcomer", "x", at=now))
        for panel in ("trending", "new", "lists", "notifications"):
            expect(page.locator(f"#{panel}")).to_contain_text(MARKUP)
        expect(page.locator("#rejections")).to_contain_text("'<b>'")
        expect(page.locator("#throughput svg path")).not_to_have_count(0)
        expect(page.locator("#latency b").first).to_contain_text("s")
        expect(page.locator("#hit-rate b")).to_contain_text("%")

        page.fill("#user", user_id)
        page.press("#user", "Enter")
        expect(page.locator("#profile-note")).to_contain_text(f"{user_id} has bought 2")
        # Each cell of the rating table shows its rating, and then the user's items that have it.
        cells = [
            cell.replace(MULTIPLICATION_SIGN, "") for cell in page.locator("#grid td").all_text_contents()
        ]
        assert cells == ["1.3", "2.3", "3.3x", "1", "2", "3", "0.7", "1.7old", "2.7"]
        expect(page.locator("#their-list li").first).to_contain_text(f"{MARKUP}after x")
        page.locator("#neighbours").get_by_role("button", name="B").click()
        expect(page.locator("#profile-note")).to_contain_text("B has bought 2")

        for width in (1400, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.title() == "freshrec"
        assert page.locator("img").count() == 0
        assert errors == []
        assert all(url.startswith(client.url) for url in requested_urls)
    expect(page.locator("#state")).to_have_text("Cannot reach the server")


def test_dashboard_prompts_for_token(page, tmp_path):
    with run_server(tmp_path, "--ranker", "paper", env={"FRESHREC_HTTP_READ_TOKEN": READ_TOKEN}) as client:
        page.goto(client.url)
        for token, expected_state in [("wrong", "Wrong token"), (READ_TOKEN, "Live")]:
            page.fill("#token", token)
            page.press("#token", "Enter")
            expect(page.locator("#state")).to_have_text(expected_state)
        expect(page.locator("#login")).to_be_hidden()


def test_cross_origin_page_cannot_read_or_write(page, tmp_path):
    fetch_script = """([url, body]) => Promise.allSettled([
        fetch(url + "/v1/users/A/recommendations").then(response => response.text()),
        fetch(url + "/v1/purchases", {method: "POST", mode: "no-cors", body}),
    ]).then(results => results[0].status)"""
    with (
        run_server(tmp_path, "--ranker", "paper") as client,
        HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as other_origin,
    ):
        threading.Thread(target=other_origin.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other_origin.server_port}")
        read_outcome = page.evaluate(fetch_script, [client.url, '{"user_id": "A", "item_id": "x"}'])
        assert read_outcome == "rejected"
        assert client.fetch_body("/dashboard/user?id=A")["purchases"] == 0
        page.close()
        other_origin.shutdown()
