"""`freshrec status`: report the state of the store, its workers and the Kafka lag."""

import asyncio
from typing import TYPE_CHECKING, Any

import orjson

from freshrec.cli.options import (
    INPUT_TOPIC_SETTINGS,
    KAFKA_SETTINGS,
    DataDirOption,
    JsonOption,
    with_settings,
)
from freshrec.console.terminal import escape_control_characters, print_lines
from freshrec.settings.app import AppSettings
from streams.common.errors import BrokerError
from streams.messages.timestamps import format_time

if TYPE_CHECKING:
    from store.admin.status import StoreStatus

_KAFKA_TIMEOUT_SECONDS = 15.0
_BYTES_PER_MB = 1e6
_TITLE_WIDTH = 10


@with_settings("redis", *KAFKA_SETTINGS, *INPUT_TOPIC_SETTINGS, "orders_topic")
def status(settings: AppSettings, data_dir: DataDirOption = None, as_json: JsonOption = False) -> None:
    """Show the lag, the clock, the owners, the sizes and any problems."""
    from freshrec.cli.store_access import run_with_store
    from store.admin.status import read_status

    store_status = run_with_store(settings, data_dir, read_status)
    report = _build_report(store_status, settings, is_embedded=data_dir is not None)
    if as_json:
        print_lines([orjson.dumps(report)])
    else:
        print_lines(escape_control_characters(line).encode() for line in _format_report(report))


def _build_report(store_status: StoreStatus, settings: AppSettings, *, is_embedded: bool) -> dict[str, Any]:
    """Return the `--json` object. Lags are None if the store `is_embedded` or Kafka is unreachable."""
    from store.core.health import NO_APPEND_ONLY_MESSAGE

    stored_offsets = store_status.offsets
    problems = _find_store_problems(store_status, is_embedded=is_embedded)
    problems += _find_settings_problems(store_status)
    lags: dict[str, int] = {}
    total_lag = None
    if not is_embedded:
        try:
            end_offsets = asyncio.run(_fetch_end_offsets(settings))
        except BrokerError as error:
            problems.append(str(error))
        else:
            problems += _find_topic_problems(stored_offsets, end_offsets, settings)
            for partition, end_offset in end_offsets.items():
                lags[partition] = max(end_offset - stored_offsets.get(partition, 0), 0)
            total_lag = sum(lags.values())
    return {
        "clock": format_time(store_status.stream_time) if store_status.stream_time else None,
        "lag": total_lag,
        "partitions": [
            {"partition": partition, "offset": stored_offsets.get(partition, 0), "lag": lags.get(partition)}
            for partition in lags or sorted(stored_offsets)
        ],
        "records": store_status.records,
        "withheld_notifications": store_status.withheld_notifications,
        "workers": store_status.workers,
        "sizes": store_status.sizes | {"sold_items": store_status.sold_item_count},
        "settings": store_status.settings,
        "missing": store_status.missing,
        # A warning is a risk that the deployment may have to accept, so it is not a reason to alert.
        "warnings": [] if store_status.health.append_only else [NO_APPEND_ONLY_MESSAGE],
        "problems": problems,
    }


async def _fetch_end_offsets(settings: AppSettings) -> dict[str, int]:
    """Return the end offset of each input partition, keyed by "topic:partition"."""
    from streams.kafka.connection import translate_kafka_errors
    from streams.kafka.topics import fetch_input_offsets

    async with translate_kafka_errors(settings), asyncio.timeout(_KAFKA_TIMEOUT_SECONDS):
        return (await fetch_input_offsets(settings)).end_offsets


def _find_store_problems(store_status: StoreStatus, *, is_embedded: bool) -> list[str]:
    from store.core.health import OUT_OF_MEMORY_MESSAGE
    from store.event_log.log import MAX_LOG_BYTES

    health = store_status.health
    problems = []
    if health.eviction_problem:
        problems.append(health.eviction_problem)
    if health.log_capacity_bytes < 0:
        problems.append(OUT_OF_MEMORY_MESSAGE)
    if is_embedded and store_status.has_output_backlog:
        problems.append("Messages are waiting for an output of `run` that was not being read.")
    if store_status.is_exporting and store_status.sizes["log_bytes"] > MAX_LOG_BYTES / 2:
        problems.append("An export is holding the log, which is filling.")
    if store_status.is_recovering:
        problems.append("Lists are waiting while Redis regains what it may have lost.")
    if not is_embedded and store_status.unowned_shard_count:
        problems.append(f"{store_status.unowned_shard_count} shards have no running owner.")
    for gap in store_status.missing:
        problems.append(
            f"The events at offsets {gap.first_offset} to {gap.last_offset} of {gap.partition} are lost."
        )
    return problems


def _find_settings_problems(store_status: StoreStatus) -> list[str]:
    from streams.runtime.settings_merger import format_setting_value

    problems = []
    for worker in store_status.workers:
        for name, given_value in worker.given_settings.items():
            stored_value = store_status.settings.get(name)
            if given_value != stored_value:
                problems.append(
                    f"{worker.name} was given {name} = {format_setting_value(name, given_value)}, but "
                    f"{format_setting_value(name, stored_value)} is in force. Its restart would change that."
                )
    is_pin_given = any(worker.given_settings.get("at") for worker in store_status.workers)
    if store_status.settings.get("at") and store_status.workers and not is_pin_given:
        problems.append("The clock is pinned, but no running worker was given `at`. Restart one to unpin it.")
    return problems


def _find_topic_problems(
    stored_offsets: dict[str, int], end_offsets: dict[str, int], settings: AppSettings
) -> list[str]:
    problems = []
    for topic in settings.get_input_topics():
        if f"{topic}:0" not in end_offsets:
            problems.append(f"Kafka has no topic {topic}.")
    for partition, end_offset in end_offsets.items():
        if end_offset < stored_offsets.get(partition, 0):
            problems.append(f"{partition} ends before the stored offset, so it may have been recreated.")
    return problems


def _format_report(report: dict[str, Any]) -> list[str]:
    """Return `report` as lines of text, with each section's title on its first line."""
    sizes = report["sizes"]
    lag = report["lag"]
    withheld = report["withheld_notifications"]
    redis_mb = sizes["redis_bytes"] / _BYTES_PER_MB
    log_mb = sizes["log_bytes"] / _BYTES_PER_MB
    item_text = f"{sizes['items']:,} items"
    if sizes["sold_items"] is not None:
        item_text = f"{sizes['sold_items']:,} sold items"
    worker_lines = [
        f"{worker.name}: {worker.shards} shards, {worker.log_bytes_behind:,} bytes behind in the log"
        for worker in report["workers"]
    ]
    sections = {
        "Clock": [report["clock"] or "waiting for the first purchase"],
        "Ranker": [report["settings"].get("ranker", "not set yet")],
        "Lag": [] if lag is None else [f"{lag:,} records"],
        "Records": [", ".join(f"{count:,} {outcome}" for outcome, count in report["records"].items())],
        "Withheld": [
            f"{withheld['item_cap']:,} notifications by item cap, {withheld['total_cap']:,} by total cap"
        ],
        "Sizes": [
            f"{sizes['users']:,} users, {item_text}, {sizes['erased']:,} erase marks",
            f"{sizes['lists']:,} lists, {sizes['pending']:,} of them not yet delivered",
            f"{redis_mb:,.1f} MB in Redis, {log_mb:,.1f} MB in the log",
        ],
        "Workers": worker_lines or ["none"],
        "Warnings": report["warnings"],
        "Problems": report["problems"] or ["none"],
    }
    lines = []
    for title, section_lines in sections.items():
        for line_index, line in enumerate(section_lines):
            label = title if line_index == 0 else ""
            lines.append(f"{label:{_TITLE_WIDTH}}{line}")
    return lines
