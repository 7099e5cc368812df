"""Kafka and Redis as a provider runs them: with TLS, authentication, and no permission to create topics."""

import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    NewTopic,
    ResourcePatternType,
    ResourceType,
)

from tests.support.cluster import TOPIC_ROLES, Cluster
from tests.support.commands import PURCHASES_HEADER, parse_json_lines, run_freshrec, write_csv
from tests.support.pipeline_harness import T0
from tools.kafka import can_run_kafka, create_kafka_server
from tools.processes import LOOPBACK, find_free_port
from tools.redis import create_redis_server

PASSWORD = "hunter2-s3cret"
# `create_kafka_server` fills in the fields with doubled braces.
BROKER_PROPERTIES = """
listeners=PLAINTEXT://{{host}}:{{port}},CONTROLLER://{{host}}:{{controller_port}},{listeners}
advertised.listeners=PLAINTEXT://{{host}}:{{port}},{listeners}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL
ssl.keystore.type=PEM
ssl.keystore.location={keystore_path}
ssl.truststore.type=PEM
ssl.truststore.location={certificate_path}
listener.name.ssl.ssl.client.auth=required
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
listener.name.sasl_ssl.plain.sasl.jaas.config={plain_module} required user_shop="{password}";
listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config={scram_module} required;
listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config={scram_module} required;
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS;User:CN=localhost
auto.create.topics.enable=false
"""


class ManagedServers(NamedTuple):
    """The addresses and credentials of a secured broker and a secured Redis."""

    plaintext_address: str  # The test itself connects here, as a super user.
    sasl_address: str
    mutual_tls_address: str
    redis_address: str
    redis_url: str
    certificate_path: Path  # self-signed, so it is also the CA and the client certificate
    key_path: Path


def create_certificate(directory):
    """Write a self-signed certificate for the loopback address, and return its path and its key's."""
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem"
    subject_options = ["-subj", "/CN=localhost", "-addext", f"subjectAltName=IP:{LOOPBACK}"]
    subprocess.run([*command.split(), *subject_options], cwd=directory, check=True, capture_output=True)
    return directory / "cert.pem", directory / "key.pem"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    if not can_run_kafka():
        pytest.skip("needs Apache Kafka (install Java and Maven)")
    directory = tmp_path_factory.mktemp("managed")
    certificate_path, key_path = create_certificate(directory)
    keystore_path = directory / "keystore.pem"
    keystore_path.write_text(key_path.read_text() + certificate_path.read_text())

    sasl_address = f"{LOOPBACK}:{find_free_port()}"
    mutual_tls_address = f"{LOOPBACK}:{find_free_port()}"
    broker_properties = BROKER_PROPERTIES.format(
        keystore_path=keystore_path,
        certificate_path=certificate_path,
        password=PASSWORD,
        listeners=f"SASL_SSL://{sasl_address},SSL://{mutual_tls_address}",
        plain_module="org.apache.kafka.common.security.plain.PlainLoginModule",
        scram_module="org.apache.kafka.common.security.scram.ScramLoginModule",
    )
    scram_credentials = [f"SCRAM-SHA-{bits}=[name=shop,password={PASSWORD}]" for bits in (256, 512)]

    redis_port = find_free_port()
    redis_address = f"{LOOPBACK}:{redis_port}"
    redis_options = (
        f"--tls-port {redis_port} --tls-cert-file {certificate_path} --tls-key-file {key_path} "
        f"--tls-auth-clients no --user default on >{PASSWORD} ~* +@all -config"
    )
    with (
        create_kafka_server(directory / "kafka", None, broker_properties, scram_credentials) as kafka_address,
        create_redis_server(directory / "redis", None, *redis_options.split()),
    ):
        yield ManagedServers(
            plaintext_address=kafka_address,
            sasl_address=sasl_address,
            mutual_tls_address=mutual_tls_address,
            redis_address=redis_address,
            redis_url=f"rediss://:{PASSWORD}@{redis_address}?ssl_ca_certs={certificate_path}",
            certificate_path=certificate_path,
            key_path=key_path,
        )


@pytest.fixture
def cluster(servers, prefix, tmp_path, monkeypatch):
    """A `Cluster` on the managed servers, whose workers authenticate over SASL as the user "shop"."""
    monkeypatch.setenv("FRESHREC_KAFKA_PASSWORD", PASSWORD)
    monkeypatch.setenv("FRESHREC_KAFKA_USERNAME", "shop")
    monkeypatch.setenv("FRESHREC_KAFKA_CA_FILE", str(servers.certificate_path))
    with Cluster(servers.plaintext_address, servers.redis_url, prefix, tmp_path) as cluster:
        cluster.flags = ["--kafka", servers.sasl_address, "--prefix", prefix]
        yield cluster


def grant_permissions(cluster, *, allow_group=True, allow_write=True):
    """Grant "shop" the minimal ACLs in docs/operations.md, optionally without the group's or the writes."""
    output_operation = AclOperation.WRITE if allow_write else AclOperation.DESCRIBE
    permissions = [
        (ResourceType.TOPIC, cluster.get_topic_name(role), AclOperation.READ)
        for role in ("purchases", "items")
    ]
    for role in ("recommendations", "notifications", "rejected"):
        permissions.append((ResourceType.TOPIC, cluster.get_topic_name(role), output_operation))
    if allow_group:
        permissions.append((ResourceType.GROUP, cluster.prefix, AclOperation.READ))
    bindings = [
        AclBinding(
            resource_type,
            name,
            ResourcePatternType.LITERAL,
            "User:shop",
            "*",
            operation,
            AclPermissionType.ALLOW,
        )
        for resource_type, name, operation in permissions
    ]
    admin_client = cluster.create_admin_client()
    for request in admin_client.create_acls(bindings).values():
        request.result()


def create_topics(cluster):
    topics = [NewTopic(cluster.get_topic_name(role), num_partitions=3) for role in TOPIC_ROLES]
    admin_client = cluster.create_admin_client()
    for request in admin_client.create_topics(topics).values():
        request.result()


@pytest.mark.parametrize("mechanism", ["plain", "scram-sha-256", "scram-sha-512"])
def test_worker_runs_with_sasl_and_minimal_acls(cluster, mechanism):
    grant_permissions(cluster)
    create_topics(cluster)
    cluster.flags += ["--kafka-sasl", mechanism]
    worker = cluster.start_worker("--ranker", "paper")
    cluster.produce([{"user_id": "A", "item_id": "x"}, {"user_id": "B", "item_ids": ["x", "y"]}, b"bad"])
    cluster.wait_for_lists({"A": ["y"], "B": []})
    status = cluster.get_status()
    assert status["lag"] == 0
    assert status["problems"] == []
    assert len(status["partitions"]) == 6
    assert PASSWORD not in worker.log_path.read_text()
    assert PASSWORD not in repr(status)


def test_send_and_tail_use_client_certificate(servers, prefix):
    path = write_csv(Path("p.csv"), PURCHASES_HEADER, [("A", "x", T0)])
    flags = ["--kafka", servers.mutual_tls_address, "--prefix", prefix]
    flags += ["--kafka-ca-file", servers.certificate_path]
    assert "--kafka-cert-file" in run_freshrec("send", path, *flags, status=1).stderr

    flags += ["--kafka-cert-file", servers.certificate_path, "--kafka-key-file", servers.key_path]
    run_freshrec("send", path, *flags)
    (record,) = parse_json_lines(run_freshrec("tail", "purchases", "--no-follow", *flags).stdout)
    assert record["user_id"] == "A"


@pytest.mark.parametrize(
    ("variables", "expected_error"),
    [
        ({"KAFKA_PASSWORD": "hunter2-wrong"}, "refused the login"),
        ({"KAFKA_PASSWORD": "hunter2-wrong", "KAFKA_SASL": "scram-sha-512"}, "refused the login"),
        ({"KAFKA_CA_FILE": ""}, "certificate failed"),
        ({"KAFKA_CA_FILE": "missing.pem"}, "--kafka-ca-file"),
        ({"KAFKA_TLS": "no"}, "--kafka-tls"),
        ({"KAFKA_USERNAME": "", "KAFKA_PASSWORD": ""}, "--kafka-username"),
        ({"KAFKA_USERNAME": ""}, "needs both"),
        ({}, "would not create the topic"),
        ({"REDIS": "rediss://:hunter2-wrong@{address}?ssl_ca_certs={certificate}"}, "refused the login"),
        ({"REDIS": f"rediss://:{PASSWORD}@{{address}}"}, "ssl_ca_certs"),
        ({"REDIS": f"redis://:{PASSWORD}@{{address}}"}, "rediss://"),
        ({"REDIS": "rediss://:hunter2/x@{address}"}, "percent-encoded"),
    ],
    ids=str,
)
def test_connection_error_names_cause_without_password(
    servers, cluster, monkeypatch, variables, expected_error
):
    grant_permissions(cluster)
    for name, template in ({"REDIS": servers.redis_url} | variables).items():
        value = template.format(address=servers.redis_address, certificate=servers.certificate_path)
        monkeypatch.setenv(f"FRESHREC_{name}", value)
    (line,) = run_freshrec("worker", *cluster.flags, status=1).stderr.splitlines()
    assert expected_error in line
    assert "hunter2" not in line


def test_worker_resumes_after_write_acl_granted(cluster):
    grant_permissions(cluster, allow_write=False)
    create_topics(cluster)
    worker = cluster.start_worker("--ranker", "paper")
    cluster.produce([{"user_id": "A", "item_id": "x"}])
    cluster.wait_for_log(worker, "denied")
    grant_permissions(cluster)
    cluster.wait_for_lists({"A": []})


def test_denied_consumer_group_is_logged(cluster):
    grant_permissions(cluster, allow_group=False)
    create_topics(cluster)
    worker = cluster.start_worker(wait=False)
    cluster.wait_for_log(worker, "denied the consumer group")
