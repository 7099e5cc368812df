"""The dashboard's shop-wide data: time series of the metrics, recent messages and top items."""

import asyncio
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import orjson

from recommender.index.index import Index
from recommender.json_codec import decode_json
from recommender.native.arrays import Array
from streams.common.metrics import LATENCY_BOUNDS
from streams.messages.timestamps import format_time, get_wall_time_ms
from streams.queries.service import Service
from streams.serialization.list_messages import format_stream_time

_SAMPLE_INTERVAL_SECONDS = 1
_MAX_SERIES_POINTS = 61  # 60 intervals
_LATENCY_WINDOW_SAMPLES = 5
_HIT_RATE_WINDOW_SAMPLES = 30
_TOP_ITEM_COUNT = 8


class _Sample(NamedTuple):
    """The cumulative counters of `Metrics` at one wall-clock time."""

    time_ms: int
    event_count: int
    list_count: int
    scored_purchase_count: int
    hit_count: int
    latency_counts: Array  # one count for each histogram bucket


class OverviewSampler:
    """Samples the metrics of `service` every second, and keeps the last minute as a time series."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._metrics = service.metrics
        self._samples: deque[_Sample] = deque(maxlen=_HIT_RATE_WINDOW_SAMPLES + 1)
        self._series: deque[dict[str, float | None]] = deque(maxlen=_MAX_SERIES_POINTS)

    async def run(self) -> None:
        """Record samples until cancelled."""
        while True:
            self._samples.append(self._read_sample())
            if len(self._samples) > 1:
                self._series.append(self._compute_latest_point())
            await asyncio.sleep(_SAMPLE_INTERVAL_SECONDS)

    def build_snapshot(self) -> dict[str, Any]:
        """Return the body of /dashboard/overview. Its `shop` is None until a replica has caught up."""
        replica = self._service.replica
        metrics = self._metrics
        lists = [orjson.loads(outgoing.message) for outgoing in reversed(metrics.recent_lists)]
        notifications = [
            orjson.Fragment(notification.message)
            for notification in reversed(metrics.recent_notifications)
            if not (replica and _names_banned_item(replica.index, [decode_json(notification.message)]))
        ]
        if replica:  # A message may predate a ban.
            lists = [message for message in lists if not _names_banned_item(replica.index, message["items"])]
        return {
            "connected": self._service.is_connected,
            "lag": self._service.get_lag(),
            "series": list(self._series),
            "lists": lists,
            "notifications": notifications,
            "rejections": [rejection._asdict() for rejection in reversed(metrics.recent_rejections)],
            "shop": _build_shop_summary(replica.index, lists) if replica else None,
        }

    def _read_sample(self) -> _Sample:
        metrics = self._metrics
        return _Sample(
            time_ms=get_wall_time_ms(),
            event_count=metrics.event_counts.total(),
            list_count=metrics.list_count,
            scored_purchase_count=metrics.scored_purchase_count,
            hit_count=metrics.hit_count,
            latency_counts=metrics.latency_counts.copy(),
        )

    def _compute_latest_point(self) -> dict[str, float | None]:
        """Return rates per second over the last interval, and latency and hit rate over their windows."""
        samples = self._samples
        latest = samples[-1]
        previous = samples[-2]
        latency_window_start = samples[max(len(samples) - 1 - _LATENCY_WINDOW_SAMPLES, 0)]
        hit_window_start = samples[0]
        elapsed_seconds = max(latest.time_ms - previous.time_ms, 1) / 1000
        latency_counts = latest.latency_counts - latency_window_start.latency_counts
        scored_purchase_count = latest.scored_purchase_count - hit_window_start.scored_purchase_count
        hit_count = latest.hit_count - hit_window_start.hit_count
        return {
            "events": (latest.event_count - previous.event_count) / elapsed_seconds,
            "lists": (latest.list_count - previous.list_count) / elapsed_seconds,
            "median": _estimate_latency_quantile(latency_counts, 0.5),
            "p99": _estimate_latency_quantile(latency_counts, 0.99),
            "hit_rate": hit_count / scored_purchase_count if scored_purchase_count else None,
        }


def _names_banned_item(index: Index, entries: list[dict[str, Any]]) -> bool:
    """Return whether the `item_id` or `because` of any of `entries` is a banned item."""
    item_ids = [entry[name] for entry in entries for name in ("item_id", "because") if entry.get(name)]
    return bool(index.availability.is_banned(index.items.get_indexes(item_ids)).any())


def _estimate_latency_quantile(bucket_counts: Array, quantile: float) -> float | None:
    """Return seconds, interpolated linearly within the bucket as in Prometheus, or None without data."""
    if not bucket_counts.any():
        return None
    cumulative_counts = [0, *bucket_counts.cumsum()]
    bounds = [0, *LATENCY_BOUNDS, LATENCY_BOUNDS[-1]]  # The overflow bucket reports the last finite bound.
    return float(np.interp(quantile * bucket_counts.sum(), cumulative_counts, bounds))


def _build_shop_summary(index: Index, recent_lists: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the totals and top items of `index`, and the titles of the items in `recent_lists`."""
    all_items = np.arange(len(index.items))
    sales, trends = index.compute_decayed_sales()
    launch_times = index.get_launch_times(all_items)
    is_eligible = index.is_eligible(all_items)

    def describe_items(items: Array) -> list[dict[str, Any]]:
        return [
            {
                "item_id": index.items.ids[item],
                "title": index.titles[item],
                "sales": round(float(sales[item]), 1),
                "launched_at": format_time(int(launch_times[item])),
            }
            for item in items.tolist()
        ]

    listed_item_ids = {entry["item_id"] for message in recent_lists for entry in message["items"]}
    return {
        "clock": format_stream_time(index),
        "ranker": index.settings.ranker,
        "users": int(index.has_interactions(slice(len(index.users))).sum()),
        "items": int(is_eligible.sum()),
        "trending": describe_items(_select_top_items(trends, is_eligible & np.isfinite(trends))),
        "new": describe_items(_select_top_items(launch_times, is_eligible)),
        "titles": [[item_id, index.catalogue.get_value(item_id, "title")] for item_id in listed_item_ids],
    }


def _select_top_items(values: Array, mask: Array) -> Array:
    """Return the indexes of the largest `values` where `mask` is set, in descending order of value."""
    items = np.flatnonzero(mask)
    if len(items) > _TOP_ITEM_COUNT:
        items = items[np.argpartition(values[items], -_TOP_ITEM_COUNT)[-_TOP_ITEM_COUNT:]]
    return items[np.argsort(-values[items], kind="stable")]
