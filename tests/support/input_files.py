"""Sample input files, and helpers that read a file as the commands do."""

from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from freshrec.readers.batches import read_batches
from freshrec.readers.import_report import ImportReport
from freshrec.readers.source import Source
from freshrec.settings.app import AppSettings
from recommender.events import EventType
from streams.serialization.event_parser import parse_batches
from tests.support.pipeline_harness import T0, get_order_lines

CLEAN_CSV = f"user_id,item_id,timestamp\nZoë,007,{T0}\n17850,x,{T0}\n"
CLEAN_EVENTS = [("Zoë", "007", T0 * 1000, False), ("17850", "x", T0 * 1000, False)]
T0_DATETIME = datetime(2023, 11, 14, 22, 13, 20)


class OrderLine(NamedTuple):
    """An interaction with one item."""

    user_id: str
    item_id: str
    time_ms: int
    event_type: int


async def read_file(path, kind="purchases", **setting_values):
    """Read the file at `path` under `AppSettings(**setting_values)`, and log the import report.

    Return its events: for each batch the `OrderLine`s, the (item_id, fields) changes and then the erasures.
    """
    sources = [Source(Path(path), kind)]
    settings = AppSettings(**setting_values)
    report = ImportReport()
    all_events = []
    async for batch in read_batches(sources, settings, report):
        events, rejections, _ = parse_batches(batch)
        report.record_rejections(rejections)
        all_events += [OrderLine(*line) for line in get_order_lines(events)]
        all_events += [(change.item_id, change.fields) for change in events.item_changes]
        all_events += events.erasures
    report.write_summary()
    return all_events


async def read_content(content, **options):
    """Write the text or bytes `content` to file.csv, and return `read_file` of it with `options`."""
    path = Path("file.csv")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return await read_file(path, **options)


def get_user_item_pairs(events):
    """Return (user_id, item_id) for each purchase in `events`, with the type appended for any other line."""
    return [
        (event.user_id, event.item_id, EventType(event.event_type).name.lower())
        if event.event_type
        else (event.user_id, event.item_id)
        for event in events
        if isinstance(event, OrderLine)
    ]
