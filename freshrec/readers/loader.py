"""Loads input files into an in-memory index, without Redis or Kafka."""

import asyncio
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from freshrec.readers.batches import read_batches
from freshrec.readers.import_report import ImportReport
from freshrec.readers.source import open_sources
from freshrec.settings.app import AppSettings
from streams.messages.timestamps import get_wall_time_ms
from streams.serialization.arrival_clock import ArrivalClock
from streams.serialization.event_parser import parse_batches

if TYPE_CHECKING:
    from recommender.evaluation.history import History
    from recommender.index.index import Index
    from recommender.ranking.protocol import Ranker


def load_index(
    settings: AppSettings, purchase_paths: list[Path], items_path: Path | None, as_of_ms: int | None = None
) -> tuple[Index, Ranker]:
    """Return an index of `purchase_paths` and `items_path` and its ranker, and log the import report.

    With `as_of_ms` (Unix milliseconds), later events are dropped and the stream time is set to it. Otherwise
    the stream time is that of the latest purchase, or the wall time if there is no purchase.
    """
    sources = open_sources(purchase_paths, items_path)
    report = ImportReport()
    # These imports are slow. They follow `open_sources`, so that a wrong path fails immediately.
    from recommender.api.factory import create_ranker
    from recommender.index.index import Index

    index = Index(settings)
    ranker = create_ranker(index)

    async def apply_batches() -> int:
        """Apply every batch to `index`, and return the time of the latest purchase, or 0."""
        latest_time_ms = 0
        clocks: dict[str, ArrivalClock] = defaultdict(ArrivalClock)
        async for batch in read_batches(sources, settings, report):
            events, rejections, _ = parse_batches(batch, clocks=[clocks[batch.kind]])
            report.record_rejections(rejections)
            index.apply_events(events if as_of_ms is None else events.drop_lines_after(as_of_ms))
            latest_time_ms = max(latest_time_ms, events.get_latest_purchase_time())
        return latest_time_ms

    latest_purchase_time_ms = asyncio.run(apply_batches())
    report.write_summary()
    index.set_stream_time(as_of_ms or latest_purchase_time_ms or get_wall_time_ms())
    return index, ranker


def load_history(settings: AppSettings, purchase_paths: list[Path], items_path: Path | None) -> History:
    """Return the events in `purchase_paths` and `items_path` as a `History` for offline evaluation."""
    index, _ = load_index(settings.model_copy(update={"ranker": "pure"}), purchase_paths, items_path)
    from recommender.evaluation.history import History

    return History.from_index(index)
