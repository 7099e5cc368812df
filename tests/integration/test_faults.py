"""Short runs of the fault suite, and the plan of the long one that `make faults` runs."""

import pytest

from tests.faults.injector import FaultInjector
from tests.faults.suite import ALL_FAULTS, COMMON_FAULTS, plan_faults, run_suite, start_servers
from tools.kafka import can_run_kafka

FAULTS_BY_RANKER = {
    "paper": COMMON_FAULTS,
    "blend": [FaultInjector.roll_back_redis, FaultInjector.kill_worker],
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Servers for this module only, because the faults restart them."""
    if not can_run_kafka():
        pytest.skip("needs Apache Kafka (install Java and Maven); the mock cluster cannot be restarted")
    with start_servers(tmp_path_factory.mktemp("faults")) as servers:
        yield servers


@pytest.mark.timeout(480)
@pytest.mark.parametrize(("ranker", "faults"), FAULTS_BY_RANKER.items(), ids=FAULTS_BY_RANKER)
def test_workers_survive_common_faults(servers, tmp_path, ranker, faults):
    summary, *table = run_suite(servers, tmp_path, faults, ranker=ranker, seed=0, session_timeout=3)
    print(summary, *table, sep="\n")
    assert summary.startswith(f"{len(faults)} faults")


@pytest.mark.parametrize("fault_count", [len(ALL_FAULTS), 20, 80])
def test_plan_starts_with_every_fault_and_never_loses_records(fault_count):
    trimming_fault = FaultInjector.expire_commits_and_trim_topics
    for seed in range(50):
        faults = plan_faults(fault_count, seed)
        assert len(faults) == fault_count
        assert FaultInjector.empty_redis not in faults[faults.index(trimming_fault) :]
        first_round = faults[: len(ALL_FAULTS)]
        assert len(set(first_round)) == len(ALL_FAULTS)
