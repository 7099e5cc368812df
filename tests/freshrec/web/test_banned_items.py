"""No route names an item that is not `recommendable`."""

import json

from tests.support.http_client import run_server
from tests.support.pipeline_harness import make_undated_purchase


def test_routes_omit_banned_item(tmp_path):
    paths = ["/v1/users/A/recommendations", "/dashboard/user?id=A", "/dashboard/overview"]
    with run_server(tmp_path, "--ranker", "blend") as client, client.open_stream("user_id=A") as messages:
        purchases = [make_undated_purchase("A", "secret"), make_undated_purchase("B", "secret", "y")]
        client.fetch_body("/v1/purchases", purchases)
        assert next(messages)["items"][0]["because"] == "secret"
        for path in paths:
            assert "secret" in json.dumps(client.fetch_body(path)), path

        client.fetch_body("/v1/items", {"item_id": "secret", "recommendable": False})
        for path in paths:
            assert "secret" not in json.dumps(client.fetch_body(path)), path
        (similar_item,) = client.fetch_body("/v1/items/secret/similar")["items"]
        assert "secret" not in json.dumps(similar_item)
        assert 'freshrec_notifications_withheld_total{cap="item_cap"} 0' in client.fetch_body("/metrics")
