"""The /metrics route."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import wait_until
from tests.support.http_client import run_server
from tests.support.pipeline_harness import make_undated_purchase


def scrape_metrics(client):
    """Return each sample's value, keyed by its name followed by its label values."""
    families = text_string_to_metric_families(client.fetch_body("/metrics"))
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_events_latency_and_hits(tmp_path):
    with run_server(tmp_path, "--ranker", "paper") as client, client.open_stream("user_id=A") as messages:
        client.fetch_body(
            "/v1/purchases", [make_undated_purchase("A", "x"), make_undated_purchase("B", "x", "y")]
        )
        next(messages)
        client.fetch_body(
            "/v1/purchases", make_undated_purchase("A", "y", "p", "q", "r")
        )  # Only y is in A's list.

        def check_metrics():
            values = scrape_metrics(client)
            assert values["freshrec_events_total", "purchases"] == 3
            assert values["freshrec_purchase_to_list_seconds_count",] == 3
            assert 0 < values["freshrec_purchase_to_list_seconds_sum",] < 30
            assert values["freshrec_hits_total",] == 1
            assert values["freshrec_hit_rate",] == 0.25
            assert values["freshrec_list_age_seconds", "1"] == 0
            assert values["freshrec_ready",] == 1

        wait_until(check_metrics, timeout=20)
