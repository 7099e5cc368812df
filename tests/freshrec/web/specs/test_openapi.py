"""Conformance of the HTTP API to its OpenAPI document, checked by Schemathesis."""

import subprocess
import sys
from pathlib import Path

from tests.support.http_client import run_server
from tests.support.pipeline_harness import make_undated_purchase

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_responses_conform_to_openapi_document(tmp_path):
    executable = Path(sys.executable).with_name("schemathesis")
    options = ["--checks", CHECKS, "--exclude-path", "/v1/stream", "--seed", "1", "--max-examples", "40"]
    item_ids = [f"i{index:02}" for index in range(25)]
    with run_server(tmp_path) as client:
        # Schemathesis often generates the id "0", so these give it non-empty responses to check.
        client.fetch_body(
            "/v1/purchases", [make_undated_purchase("0", "0"), make_undated_purchase("B", "0", *item_ids)]
        )
        result = subprocess.run(
            [executable, "run", f"{client.url}/openapi.json", *options], capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout[-5000:]
        assert "Tested: 8" in result.stdout
