"""The HTTP server's tokens, start-up checks, stream limit and shutdown."""

import socket
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.commands import run_freshrec, wait_until
from tests.support.http_client import HttpClient, run_server
from tests.support.pipeline_harness import get_item_ids, make_undated_purchase

WRITE_TOKEN = "write-token-0123456789"
READ_TOKEN = "read-token-0123456789"
PURCHASES = [make_undated_purchase("A", "x"), make_undated_purchase("B", "x", "y")]


@pytest.fixture(scope="module")
def write_client(tmp_path_factory):
    """A client with the write token, of a server that requires tokens."""
    environment = {"FRESHREC_HTTP_TOKEN": WRITE_TOKEN, "FRESHREC_HTTP_READ_TOKEN": READ_TOKEN}
    directory = tmp_path_factory.mktemp("tokens")
    with run_server(directory, "--ranker", "paper", token=WRITE_TOKEN, env=environment) as client:
        yield client


def test_tokens_control_read_and_write_access(write_client):
    read_client = HttpClient(write_client.url, READ_TOKEN)
    anonymous_client = HttpClient(write_client.url)
    wrong_token_client = HttpClient(write_client.url, WRITE_TOKEN[:-1])
    write_client.fetch_body("/v1/purchases", PURCHASES)

    # If it were accepted, as an erasure or as an item change, this body would remove y from A's list.
    body = {"type": "erase", "user_id": "B", "item_id": "y", "available": False}
    for write_path in ("/v1/purchases", "/v1/%70urchases", "/v1/items"):
        assert read_client.send_request(write_path, body).status == 403
        assert anonymous_client.send_request(write_path, body).status == 401
        assert wrong_token_client.send_request(write_path, body).status == 401
    assert read_client.get_list("A") == ["y"]
    assert get_item_ids(read_client.fetch_body("/v1/recommendations", {"item_ids": ["x"]})) == ["y"]

    for read_path in (
        "/v1/users/A/recommendations",
        "/v1/stream",
        "/metrics",
        "/dashboard/overview",
        "/dashboard/user",
    ):
        assert anonymous_client.send_request(read_path).status == 401
        assert wrong_token_client.send_request(read_path).status == 401
    for public_path in ("/", "/healthz", "/readyz"):
        assert anonymous_client.send_request(public_path).status == 200


def test_invalid_http_settings_fail_at_startup(write_client, monkeypatch):
    """The cases are a public address with no token, a port in use, and a short token, which is not echoed."""
    for command in (["run", "--serve"], ["worker"], ["demo"]):
        assert "needs a token" in run_freshrec(*command, "--http", "0.0.0.0:0", status=1).stderr
    address_in_use = urlsplit(write_client.url).netloc
    assert "in use" in run_freshrec("run", "--serve", "--http", address_in_use, status=1).stderr
    assert list(Path().iterdir()) == []

    monkeypatch.setenv("FRESHREC_HTTP_TOKEN", "hunter2")
    stderr = run_freshrec("run", "--serve", status=1).stderr
    assert "FRESHREC_HTTP_TOKEN" in stderr
    assert "hunter2" not in stderr


def test_stream_connections_are_limited(write_client):
    """The limit is 32, and a closed connection no longer counts."""
    address = urlsplit(write_client.url)
    request = f"GET /v1/stream HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {READ_TOKEN}\r\n\r\n"
    connections = [socket.create_connection((address.hostname, address.port)) for _ in range(33)]
    statuses = []
    for connection in connections:
        connection.sendall(request.encode())
        statuses.append(connection.recv(len("HTTP/1.1 200"))[-3:])
    assert statuses == [b"200"] * 32 + [b"503"]
    for connection in connections:
        connection.close()

    def open_stream():
        with write_client.open_stream():
            pass

    wait_until(open_stream, timeout=20)


def test_acknowledged_write_survives_sigkill(tmp_path):
    """After the restart, SIGTERM closes an open stream and the server exits with status 0."""
    with run_server(tmp_path, "--ranker", "paper") as client:
        client.fetch_body("/v1/purchases", PURCHASES)
        client.process.kill()
    with run_server(tmp_path, "--ranker", "paper") as client, client.open_stream() as messages:
        assert client.get_list("A") == ["y"]
        client.process.terminate()
        assert client.process.wait(20) == 0
        list(messages)  # This would time out if the stream were still open.
