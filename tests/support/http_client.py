"""A blocking client for the HTTP API, and a `freshrec run --serve` process to call."""

import http.client
import json
import os
import re
import subprocess
from contextlib import closing, contextmanager
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from tests.support.commands import COMMAND, wait_until
from tests.support.pipeline_harness import get_item_ids

_SSE_DATA_PREFIX = b"data: "


class Response(NamedTuple):
    """An HTTP response."""

    status: int
    body: object  # decoded if the content type is JSON, and otherwise text
    headers: http.client.HTTPMessage


class HttpClient:
    """A client of the server at `url`, which sends `token` as its bearer token."""

    def __init__(self, url, token=None):
        self.url = url
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    @classmethod
    def connect_when_ready(cls, log_path, token=None):
        """Wait until the server that logs to `log_path` is ready, and return a client of it."""

        def connect_if_ready():
            match = re.search(r"Serving on (http://[\d.]+:\d+)", log_path.read_text())
            assert match, log_path.read_text()
            client = cls(match[1].replace("0.0.0.0", "127.0.0.1"), token)
            assert client.send_request("/readyz").status == 200
            return client

        return wait_until(connect_if_ready)

    def connect(self):
        """Return a new `HTTPConnection` to the server."""
        return http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=30)

    def send_request(self, path, body=None, headers=None, method=None):
        """Send a request and return its `Response`.

        `body` is sent as JSON unless it is bytes. `method` defaults to POST with a body, and GET without.
        """
        encoded_body = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        if method is None:
            method = "GET" if body is None else "POST"
        with closing(self.connect()) as connection:
            connection.request(method, path, encoded_body, self._headers | (headers or {}))
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.getheader("Content-Type", "").startswith("application/json")
        return Response(response.status, json.loads(text) if is_json else text, response.headers)

    def fetch_body(self, path, body=None):
        """Send a request, assert that the status is 200, and return the response body."""
        response = self.send_request(path, body)
        assert response.status == 200, response.body
        return response.body

    def get_list(self, user_id, query=""):
        """Return the item ids recommended to `user_id`, given the query string `query`."""
        return get_item_ids(self.fetch_body(f"/v1/users/{quote(user_id, safe='')}/recommendations?{query}"))

    @contextmanager
    def open_stream(self, query=""):
        """Open /v1/stream with the query string `query`, and yield an iterator of its decoded messages."""
        with closing(self.connect()) as connection:
            connection.request("GET", f"/v1/stream?{query}", headers=self._headers)
            response = connection.getresponse()
            assert response.status == 200
            assert response.getheader("Content-Type") == "text/event-stream"
            yield (
                json.loads(line.removeprefix(_SSE_DATA_PREFIX))
                for line in response
                if line.startswith(_SSE_DATA_PREFIX)
            )


@contextmanager
def run_server(directory, *flags, token=None, env=None):
    """Run `freshrec run --serve` in `directory` with `flags` and the additional variables in `env`.

    Yield an `HttpClient` that sends `token`, with the server's `Popen` as `process`. On exit, assert that
    the server logged no traceback.
    """
    log_path = directory / "serve.log"
    command = [*COMMAND, "run", "--serve", "--http", "0", *map(str, flags)]
    environment = os.environ | (env or {})
    with (
        log_path.open("w") as log_file,
        subprocess.Popen(
            command, cwd=directory, stdout=subprocess.DEVNULL, stderr=log_file, env=environment
        ) as process,
    ):
        try:
            client = HttpClient.connect_when_ready(log_path, token)
            client.process = process
            yield client
        finally:
            process.terminate()
    assert "Traceback" not in log_path.read_text(), log_path.read_text()
