"""A worker's memory does not depend on how far its backlog decompresses."""

import json
import re
import resource
import sys
from pathlib import Path

import pytest

from tests.support.pipeline_harness import make_purchase
from tests.support.record_batches import encode_batch, produce_batches

pytestmark = [
    pytest.mark.usefixtures("apache_kafka"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit and /proc"),
]

PADDING = b" " * 999_000
DATA_SEGMENT_LIMIT_BYTES = 3 * 10**9  # This protects the machine if the test fails.
MAX_RESIDENT_BYTES = 600 * 10**6


def get_peak_resident_bytes(process):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def test_worker_reads_gigabytes_of_zstd_in_bounded_memory(cluster):
    """The backlog has 1 GB in many batches, 1 GB in one batch, and 1 GB in one record."""
    padded_purchase = [json.dumps(make_purchase("B", "x")).encode(), PADDING]
    batches = [
        *[encode_batch("zstd", [padded_purchase] * 10)] * 100,
        encode_batch("zstd", [padded_purchase] * 1000),
        encode_batch("zstd", [[PADDING] * 1000, json.dumps(make_purchase("B", "y")).encode()]),
    ]
    cluster.create_topic("purchases", 1)
    produce_batches(cluster.kafka, cluster.get_topic_name("purchases"), batches)
    cluster.produce([make_purchase("A", "x")])
    worker = cluster.start_worker("--ranker", "paper", wait=False)
    resource.prlimit(worker.pid, resource.RLIMIT_DATA, (DATA_SEGMENT_LIMIT_BYTES, DATA_SEGMENT_LIMIT_BYTES))
    cluster.wait_for_log(worker, "Ready")
    cluster.wait_for_lists({"A": ["y"], "B": []})

    peak_bytes = get_peak_resident_bytes(worker)
    print(f"{sum(map(len, batches)):,} compressed bytes, {peak_bytes:,} resident bytes")
    assert peak_bytes < MAX_RESIDENT_BYTES
    assert worker.log_path.read_text().count("Ready") == 1
    assert cluster.get_status()["records"] == {"accepted": 2002, "filtered": 0, "rejected": 1}
    [rejection] = [json.loads(record.value()) for record in cluster.read_records("rejected")]
    assert (rejection["code"], rejection["offset"], rejection["length"]) == ("over_limit", 2000, 999_000_000)
