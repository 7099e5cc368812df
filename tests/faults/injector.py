"""Inject faults into workers, Redis and Kafka, and measure the time to recover from each."""

import random
import shutil
import signal
import time
from collections import defaultdict

import redis

from store.core.keys import Keys
from tests.support.commands import wait_until_true

_WORKER_COUNT = 3
_RECOVERY_TIMEOUT = 180
_READER_EXPIRY_SECONDS = 30  # After this, a silent reader no longer prevents trimming of the event log.
_AOF_DIRECTORY_NAME = "appendonlydir"


class FaultInjector:
    """Starts the workers of `cluster` with `ranker`, and injects faults into them and into `servers`.

    Each fault method returns after recovery: when a new purchase on every partition has produced a list for
    its buyer. `session_timeout` is the workers', in seconds.
    """

    def __init__(self, cluster, servers, ranker, seed, session_timeout):
        self.recovery_times = defaultdict(list)  # in seconds, by fault name
        self._cluster = cluster
        self._kafka = servers.kafka
        self._redis = servers.redis
        self._redis_directory = servers.redis_directory
        self._keys = Keys.from_prefix(cluster.prefix)
        self._rng = random.Random(seed)
        self._load = None
        self._subscriber = None
        self._worker_flags = ("--ranker", ranker, "--session-timeout", session_timeout, "--scrub-period", 20)
        self._workers = []
        self._start_workers(_WORKER_COUNT)

    def attach_clients(self, load, subscriber):
        """Detect recovery by sending probes through `load` and receiving their lists from `subscriber`."""
        self._load = load
        self._subscriber = subscriber

    def kill_worker(self):
        """Send SIGKILL to a worker, and replace it."""
        self._remove_worker(signal.SIGKILL)
        self._wait_for_recovery("Worker killed")
        self._add_worker()

    def terminate_worker(self):
        """Send SIGTERM to a worker, check its exit status, and replace it."""
        worker = self._remove_worker(signal.SIGTERM)
        self._wait_for_recovery("Worker sent SIGTERM")
        assert worker.wait(30) == 0
        self._add_worker()

    def pause_worker(self):
        """Pause a worker until the others have taken over its partitions."""
        self._pause_and_resume_worker("Worker paused past the session timeout")

    def pause_worker_until_log_trimmed(self):
        """Pause a worker until the event log is trimmed past its position."""
        self._pause_and_resume_worker(
            "Worker paused until the log is trimmed past it", min_seconds=_READER_EXPIRY_SECONDS + 4
        )

    def kill_redis(self):
        """Kill Redis, and restart it with its data."""
        self._restart_redis()
        self._wait_for_recovery("Redis killed and restarted")

    def roll_back_redis(self):
        """Kill Redis, and restart it from a snapshot that is a few seconds old."""
        self._restart_redis(self._take_redis_snapshot())
        self._wait_for_recovery("Redis back with older data")

    def empty_redis(self):
        """Kill Redis, and restart it with no data."""
        self._restart_redis(self._redis_directory / "nonexistent")
        self._wait_for_recovery("Redis back empty")

    def restart_kafka(self):
        """Kill or terminate the broker, and restart it."""
        self._restart_broker()
        self._wait_for_recovery("Broker killed or stopped, and restarted")

    def kill_worker_and_restart_kafka(self):
        """Kill a worker, restart the broker at once, and replace the worker."""
        self._remove_worker(signal.SIGKILL)
        self._restart_broker()
        self._wait_for_recovery("Worker killed as the broker restarts")
        self._add_worker()

    def pause_worker_and_roll_back_redis(self):
        """Restart Redis from a snapshot while a worker is paused."""
        snapshot_directory = self._take_redis_snapshot()
        self._pause_and_resume_worker(
            "Worker paused while Redis comes back older",
            while_paused=lambda: self._restart_redis(snapshot_directory),
        )

    def expire_commits(self):
        """Stop every worker, delete their group as Kafka does when its commits expire, and start new ones."""
        self._delete_group()
        self._wait_for_recovery("Commits expired", self._start_workers(_WORKER_COUNT))

    def expire_commits_and_trim_topics(self):
        """Like `expire_commits`, and meanwhile delete input records that Redis holds, which is no loss.

        A later `empty_redis` would lose those records.
        """
        self._delete_group()
        with redis.from_url(self._cluster.redis_url) as client:
            stored_offsets = client.hgetall(self._keys.offsets)
        for partition_name, stored_offset in sorted(stored_offsets.items()):
            topic, _, partition = partition_name.decode().rpartition(":")
            start_offset = max(int(stored_offset) - self._rng.choice([0, 1, 20]), 0)
            role = topic.removeprefix(f"{self._cluster.prefix}.")
            self._cluster.delete_records(role, partition=int(partition), before_offset=start_offset)
        self._wait_for_recovery("Commits expired, and topics trimmed", self._start_workers(_WORKER_COUNT))

    def _delete_group(self):
        """Terminate every worker, and delete their group as soon as the broker finds it empty."""
        for worker in self._workers:
            worker.terminate()
        assert [worker.wait(30) for worker in self._workers] == [0] * _WORKER_COUNT
        self._workers = []
        group_id = self._cluster.prefix
        admin_client = self._cluster.create_admin_client()
        wait_until_true(lambda: admin_client.delete_consumer_groups([group_id])[group_id].exception() is None)

    def _pause_and_resume_worker(self, fault_name, min_seconds=0, while_paused=None):
        worker = self._rng.choice(self._workers)
        resume_at = time.monotonic() + min_seconds
        worker.send_signal(signal.SIGSTOP)
        if while_paused:
            while_paused()
        self._wait_for_recovery(fault_name)
        time.sleep(max(resume_at - time.monotonic(), 1))
        worker.send_signal(signal.SIGCONT)
        self._wait_for_recovery(None)

    def _remove_worker(self, signal_number):
        worker = self._workers.pop(self._rng.randrange(len(self._workers)))
        worker.send_signal(signal_number)
        return worker

    def _add_worker(self):
        self._wait_for_recovery("Worker joins", self._start_workers(1))

    def _start_workers(self, count):
        """Start `count` workers and wait until they are ready. Return the time at which all had loaded."""
        workers = [self._cluster.start_worker(*self._worker_flags, wait=False) for _ in range(count)]
        self._workers += workers
        for worker in workers:
            self._cluster.wait_for_log(worker, "Joining the group")
        loaded_at = time.monotonic()
        for worker in workers:
            self._cluster.wait_for_log(worker, "Ready")
        return loaded_at

    def _take_redis_snapshot(self):
        """Copy Redis's append-only files, wait until the copy is out of date, and return its directory."""
        snapshot_directory = self._redis_directory / "snapshot"
        self._redis.process.send_signal(signal.SIGSTOP)
        shutil.copytree(self._redis_directory / _AOF_DIRECTORY_NAME, snapshot_directory)
        self._redis.process.send_signal(signal.SIGCONT)
        time.sleep(self._rng.uniform(1, 3))
        return snapshot_directory

    def _restart_redis(self, snapshot_directory=None):
        """Kill and restart Redis. `snapshot_directory` replaces its data, with none if it does not exist."""
        self._redis.stop(signal.SIGKILL)
        time.sleep(self._rng.uniform(0.5, 3))
        if snapshot_directory:
            aof_directory = self._redis_directory / _AOF_DIRECTORY_NAME
            shutil.rmtree(aof_directory)
            if snapshot_directory.exists():
                snapshot_directory.rename(aof_directory)
        self._redis.start()

    def _restart_broker(self):
        self._kafka.stop(self._rng.choice([signal.SIGKILL, signal.SIGTERM]))
        self._kafka.start()

    def _wait_for_recovery(self, fault_name, started_at=None):
        """Wait for the lists of new probes. Record the time since `started_at` under any `fault_name`."""
        started_at = started_at or time.monotonic()
        probe_user_ids = self._load.send_probes()
        while not all(user_id in self._subscriber.highest_version_lists for user_id in probe_user_ids):
            assert time.monotonic() < started_at + _RECOVERY_TIMEOUT, f"no recovery from: {fault_name}"
            assert all(worker.poll() is None for worker in self._workers), "a worker exited"
            time.sleep(0.02)
        if fault_name:
            self.recovery_times[fault_name].append(time.monotonic() - started_at)
        with redis.from_url(self._cluster.redis_url) as client:
            assert client.hkeys(self._keys.missing) == [], f"a loss was reported after: {fault_name}"
