"""Session hooks, and fixtures for the servers and pipelines that tests run against."""

import os
import subprocess
import sys
import uuid
import warnings

import pytest
from confluent_kafka import Producer
from hypothesis import HealthCheck, settings

from tests.support.cluster import Cluster
from tests.support.pipeline_harness import PipelineHarness
from tools.kafka import can_run_kafka, create_kafka_server
from tools.redis import create_redis_server

IS_CI = bool(os.environ.get("CI"))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Fill the kernel cache before xdist starts its workers, so that no test's timeout covers compilation."""
    is_xdist_worker = hasattr(session.config, "workerinput")
    if not is_xdist_worker and not session.config.option.collectonly:
        script = "from recommender.api.warm_up import warm_up_kernels; warm_up_kernels('blend', 'paper')"
        subprocess.run([sys.executable, "-c", script], cwd=session.config.rootpath, check=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, report a skipped test as failed."""
    report = yield
    if IS_CI and report.skipped:
        report.outcome = "failed"
        report.longrepr = f"In CI a skip is a failure: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _isolate_settings(monkeypatch, tmp_path):
    """Run each test in an empty working directory, with no FRESHREC_ environment variables."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith("FRESHREC_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    """The URL of a Redis server that the session's tests share."""
    with create_redis_server(tmp_path_factory.mktemp("redis")) as url:
        yield url


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    """The HOST:PORT of a shared broker: Apache Kafka if it can run, or else librdkafka's mock cluster."""
    if can_run_kafka():
        with create_kafka_server(tmp_path_factory.mktemp("kafka")) as address:
            yield address
    elif IS_CI:
        pytest.fail("CI must test against Apache Kafka, which needs Java and Maven.")
    else:
        warnings.warn("Java or Maven is missing, so the tests use librdkafka's mock cluster.", stacklevel=1)
        # The mock cluster runs for as long as this producer exists.
        producer = Producer({"test.mock.num.brokers": 1, "log_level": 0})
        (broker,) = producer.list_topics(timeout=10).brokers.values()
        yield f"{broker.host}:{broker.port}"


@pytest.fixture
def apache_kafka():
    """Skip the test if only the mock cluster is available."""
    if not can_run_kafka():
        pytest.skip("needs Apache Kafka (install Java and Maven); the mock cluster cannot do this")


@pytest.fixture
def prefix():
    """A unique prefix, which isolates the test's Redis keys and Kafka topics on the shared servers."""
    return f"test-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def cluster(kafka, redis_url, prefix, tmp_path):
    """A `Cluster` on the shared servers, with no worker started."""
    with Cluster(kafka, redis_url, prefix, tmp_path) as cluster:
        yield cluster


@pytest.fixture
async def harness(redis_url, prefix):
    """A `PipelineHarness` on the shared Redis, not yet started."""
    harness = PipelineHarness(redis_url, prefix)
    yield harness
    await harness.stop()


@pytest.fixture(params=["blend", "paper", "pure"])
def ranker(request):
    """The name of each personalised ranker in turn."""
    return request.param
