"""Export the service's metrics to Prometheus."""

from collections.abc import Iterator
from typing import get_args

import numpy as np
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from recommender.native.arrays import Array
from recommender.policies.notification_caps import CapName
from streams.common.metrics import LATENCY_BOUNDS, Metrics
from streams.messages.record_batch import RecordKind
from streams.messages.schemas import RejectionCode
from streams.queries.service import Service

_LIST_AGE_QUANTILES = (0.5, 0.99, 1)


def create_registry(service: Service) -> CollectorRegistry:
    """Return a registry with the metrics of `service` and of this process."""
    registry = CollectorRegistry()
    registry.register(_ServiceCollector(service))
    ProcessCollector(registry=registry)
    return registry


class _ServiceCollector(Collector):
    """Reads the current values at each scrape, so the pipeline updates only plain counters."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def collect(self) -> Iterator[Metric]:
        snapshot = self._service.get_metrics_snapshot()
        metrics = snapshot.counters
        yield GaugeMetricFamily("freshrec_ready", "1 once the index has caught up.", snapshot.is_ready)
        yield GaugeMetricFamily("freshrec_connected", "1 while the pipeline runs.", snapshot.is_connected)
        yield GaugeMetricFamily("freshrec_lag_records", "Unread in this worker's partitions.", snapshot.lag)
        events = CounterMetricFamily("freshrec_events", "Accepted records.", labels=["kind"])
        for kind in get_args(RecordKind):
            events.add_metric([kind], metrics.event_counts[kind])
        rejections = CounterMetricFamily("freshrec_rejections", "Rejected records.", labels=["reason"])
        for code in get_args(RejectionCode):
            rejections.add_metric([code], metrics.rejection_counts[code])
        yield events
        yield rejections
        yield _build_latency_histogram(metrics)
        yield _build_list_age_gauge(snapshot.list_ages)
        yield CounterMetricFamily("freshrec_filtered", "Guests' and unwanted orders.", metrics.filtered_count)
        yield CounterMetricFamily("freshrec_lists", "Published lists and tombstones.", metrics.list_count)
        yield CounterMetricFamily(
            "freshrec_notifications", "Published notifications.", metrics.notification_count
        )
        withheld = CounterMetricFamily("freshrec_notifications_withheld", "Over a cap.", labels=["cap"])
        for cap_name in get_args(CapName):
            withheld.add_metric([cap_name], metrics.withheld_counts[cap_name])
        yield withheld
        yield CounterMetricFamily(
            "freshrec_ranking_cpu_seconds", "Spent refreshing lists.", metrics.ranking_seconds
        )
        yield GaugeMetricFamily(
            "freshrec_list_memory_bytes", "For lists and neighbours.", snapshot.list_memory_bytes
        )
        scored_count = metrics.scored_purchase_count
        hit_count = metrics.hit_count
        yield CounterMetricFamily(
            "freshrec_scored_purchases", "Live purchases by users with a list.", scored_count
        )
        yield CounterMetricFamily("freshrec_hits", "Those that were on the list.", hit_count)
        yield GaugeMetricFamily(
            "freshrec_hit_rate",
            "Their ratio since the start.",
            hit_count / scored_count if scored_count else np.nan,
        )


def _build_latency_histogram(metrics: Metrics) -> Metric:
    bounds = [*map(str, LATENCY_BOUNDS), "+Inf"]
    cumulative_counts = metrics.latency_counts.cumsum().tolist()
    return HistogramMetricFamily(
        "freshrec_purchase_to_list_seconds",
        "From a live purchase's record to its buyer's refreshed list.",
        buckets=list(zip(bounds, cumulative_counts, strict=True)),
        sum_value=metrics.latency_sum,
    )


def _build_list_age_gauge(ages: Array) -> Metric:
    gauge = GaugeMetricFamily(
        "freshrec_list_age_seconds", "Since lists were last current.", labels=["quantile"]
    )
    if len(ages):
        for quantile in _LIST_AGE_QUANTILES:
            gauge.add_metric([str(quantile)], float(np.quantile(ages, quantile)))
    return gauge
