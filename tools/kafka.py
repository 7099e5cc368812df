"""A single-node Apache Kafka cluster, run from Apache's jars, which Maven downloads."""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from tools.processes import LOOPBACK, Server, find_free_port

_POM_PATH = Path(__file__).with_name("pom.xml")
_CLUSTER_ID = "ZnJlc2hyZWMtbG9jYWwtMQ"
_PROPERTIES_TEMPLATE = """
process.roles=broker,controller
node.id=1
listeners=PLAINTEXT://{host}:{port},CONTROLLER://{host}:{controller_port}
advertised.listeners=PLAINTEXT://{host}:{port}
controller.listener.names=CONTROLLER
controller.quorum.voters=1@{host}:{controller_port}
log.dirs=data
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
"""


def can_run_kafka() -> bool:
    """Return True if Java is installed, and the jars are cached or Maven is installed."""
    return bool(shutil.which("java") and (_get_jar_directory().exists() or shutil.which("mvn")))


def create_kafka_server(
    directory: Path, port: int | None = None, properties: str = "", logins: Iterable[str] = ()
) -> Server:
    """Return an unstarted broker with its data and log in `directory`. Its address is HOST:PORT.

    `port` defaults to a free one. `properties` are extra lines of server.properties, and may use the
    template's placeholders. `logins` are SCRAM credentials.
    """
    if not can_run_kafka():
        raise RuntimeError("Kafka needs Java 25 and Maven on PATH.")
    port = port or find_free_port()
    directory.mkdir(parents=True, exist_ok=True)
    template = _PROPERTIES_TEMPLATE + properties
    (directory / "server.properties").write_text(
        template.format(host=LOOPBACK, port=port, controller_port=find_free_port())
    )
    java = ["java", "-Xmx1g", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", f"{_fetch_jars()}/*"]
    format_command = [*java, "kafka.tools.StorageTool", "format", "--ignore-formatted"]
    format_command += ["-t", _CLUSTER_ID, "-c", "server.properties"]
    format_command += [f"--add-scram={login}" for login in logins]
    subprocess.run(format_command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
    broker_command = [*java, "kafka.Kafka", "server.properties"]
    return Server(broker_command, port, directory / "kafka.log", f"{LOOPBACK}:{port}")


def _get_jar_directory() -> Path:
    """Return the cache directory for the jars, whose name depends on the contents of pom.xml."""
    pom_hash = hashlib.sha256(_POM_PATH.read_bytes()).hexdigest()[:12]
    return platformdirs.user_cache_path("freshrec") / f"kafka-{pom_hash}"


def _fetch_jars() -> Path:
    """Download the jars unless they are cached, and return their directory."""
    jar_directory = _get_jar_directory()
    if not jar_directory.exists():
        print("Fetching Apache Kafka's jars with Maven.", file=sys.stderr)
        jar_directory.parent.mkdir(parents=True, exist_ok=True)
        # The final rename is atomic, so an interrupted download leaves no partial cache.
        with tempfile.TemporaryDirectory(dir=jar_directory.parent) as download_directory:
            shutil.copy(_POM_PATH, download_directory)
            command = ["mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
            subprocess.run(command, cwd=download_directory, check=True, stdout=sys.__stderr__)
            (Path(download_directory) / "jars").rename(jar_directory)
    return jar_directory
