"""`freshrec status`: item counts, warnings and differing settings."""

import json
from pathlib import Path

from freshrec.cli.commands import status as status_command
from freshrec.settings.app import AppSettings
from store.admin.status import read_status
from store.core.store import open_store
from store.event_log.reader import LogReader
from streams.runtime.settings_merger import SettingsMerger
from tests.support.commands import run_freshrec, write_json_lines
from tests.support.pipeline_harness import T0, make_erasure, make_launch, make_purchase, make_refund
from tools.redis import create_redis_server


async def build_report(store):
    return status_command._build_report(await read_status(store), AppSettings(), is_embedded=True)


def test_unsold_items_are_not_counted_as_sold():
    events = [
        make_purchase("A", "sold", "refunded"),
        make_refund("A", "refunded", T0 + 1),
        make_refund("A", "never-bought", T0 + 1),
        make_purchase("B", "erased"),
        make_erasure("B", T0),
    ]
    purchases_path = write_json_lines(Path("p.jsonl"), events)
    items_path = write_json_lines(Path("i.jsonl"), [make_launch("unsold", T0)])
    run_freshrec("run", purchases_path, "--items", items_path, "--data-dir", "state", "--ranker", "paper")
    assert " 1 sold items" in run_freshrec("status", "--data-dir", "state").stdout
    status = json.loads(run_freshrec("status", "--json", "--data-dir", "state").stdout)
    assert status["sizes"]["sold_items"] == 1
    assert status["warnings"] == []


async def test_whole_order_marker_is_not_an_item(redis_url, prefix):
    async with open_store(redis_url, prefix) as store:
        await store.run_script("register_items", "", "x")
        assert (await build_report(store))["sizes"]["items"] == 1


async def test_missing_append_only_file_is_warning(tmp_path, prefix):
    with create_redis_server(tmp_path, None, "--appendonly", "no") as url:
        async with open_store(url, prefix) as store:
            report = await build_report(store)
    assert report["problems"] == []
    assert "Warnings  Redis keeps no append-only file" in "\n".join(status_command._format_report(report))


async def test_worker_with_other_given_settings_is_problem(redis_url, prefix, monkeypatch):
    async with open_store(redis_url, prefix) as store:
        for name, given_values in {"a": {"top": 5, "ranker": "paper"}, "b": {"top": 7}, "c": {}}.items():
            monkeypatch.setattr("store.tables.settings.get_worker_name", lambda name=name: name)
            await SettingsMerger(given_values).apply_settings(store)
            await LogReader(store, name).retain_from()
        (problem,) = (await build_report(store))["problems"]
    assert problem.startswith("a was given top = 5, but 7 is in force.")
