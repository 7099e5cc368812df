"""The /v1 routes of `freshrec run --serve`."""

import json
from urllib.parse import quote

import pytest

from tests.support.http_client import run_server
from tests.support.pipeline_harness import get_item_ids, make_undated_purchase

ITEM_IDS = [f"i{index:02}" for index in range(25)]
OWNED_BY_A = ITEM_IDS[:10]
REJECTED_PURCHASE = make_undated_purchase("rejected", "pan")


@pytest.fixture(scope="module", params=["blend", "paper"])
def client(request, tmp_path_factory):
    """A client of a server that the module's tests share, once for each ranker.

    A and C own the first ten items, and B owns all 25. Six cooks own "pan" and "lid", and three own "oil".
    """
    with run_server(
        tmp_path_factory.mktemp("api"), "--ranker", request.param, "--guest-ids", "Till@Shop.test"
    ) as client:
        assert client.get_list("anyone") == []
        assert recommend_for_cart(client, item_ids=["x"]) == []
        items = [
            {"item_id": item_id, "title": f"Title {item_id}", "categories": [f"c{index % 2}", "all"]}
            for index, item_id in enumerate(ITEM_IDS)
        ]
        client.fetch_body("/v1/items", items)
        purchases = [
            make_undated_purchase("A", *OWNED_BY_A),
            make_undated_purchase("B", *ITEM_IDS),
            make_undated_purchase("C", *OWNED_BY_A),
        ]
        client.fetch_body("/v1/purchases", purchases)
        baskets = [["pan", "lid"], ["pan", "lid", "oil"]] * 3
        purchases = [make_undated_purchase(f"cook{index}", *basket) for index, basket in enumerate(baskets)]
        client.fetch_body("/v1/purchases", purchases)
        yield client


def recommend_for_cart(client, **body):
    return get_item_ids(client.fetch_body("/v1/recommendations", body))


def test_list_stays_full_with_exclusions(client):
    """A owns the ten best items, and the request excludes three more."""
    message = client.fetch_body("/v1/users/A/recommendations")
    item_ids = get_item_ids(message)
    assert message.keys() == {"user_id", "as_of", "items", "ranker", "schema_version"}
    assert len(item_ids) == 10
    assert set(item_ids).isdisjoint(OWNED_BY_A)
    for item in message["items"]:
        if item["item_id"] in ITEM_IDS:
            assert item["title"] == f"Title {item['item_id']}"

    excluded = item_ids[:3]
    comma_separated_query = f"exclude={','.join(excluded)}"
    repeated_query = "&".join(f"exclude={item_id}" for item_id in excluded)
    for query in (comma_separated_query, repeated_query):
        remaining = set(client.get_list("A", query))
        assert len(remaining) == 10
        assert remaining.isdisjoint([*excluded, *OWNED_BY_A])

    assert client.get_list("A", "top=1") == item_ids[:1]
    assert len(client.get_list("A", "top=14")) == 14
    assert client.get_list("A", "top=&category=&exclude=") == item_ids


def test_category_filter_precedes_top_k(client):
    """The filter follows changes to an item's categories and availability."""
    assert set(client.get_list("A", "category=c0")) == set(ITEM_IDS[10::2])
    assert len(client.get_list("stranger", "category=c1")) == 10

    launch = {"item_id": "mover", "launched_at": "2020-01-01", "categories": ["a", "b"], "timestamp": 1e9}
    client.fetch_body("/v1/items", launch)
    assert client.get_list("A", "category=a") == ["mover"]
    assert client.get_list("A", "category=b") == ["mover"]
    assert client.get_list("A", "category=c") == []

    client.fetch_body(
        "/v1/items", {"item_id": "mover", "categories": ["b", "c", "x,y"], "attributes": {"url": "/m"}}
    )
    assert client.get_list("A", "category=a") == []
    for category in ("b", "c", "a,c", "x,y"):
        assert client.get_list("A", f"category={category}") == ["mover"]
    assert client.fetch_body("/v1/users/A/recommendations?category=c")["items"][0]["attributes"] == {
        "url": "/m"
    }

    # An item with no sales does not degrade the recommendations for a cart that contains it.
    assert "oil" in recommend_for_cart(client, item_ids=["pan", "mover"])[:2]
    assert "oil" in recommend_for_cart(client, item_ids=["mover", "pan"], user_id="cook0", exclude="x")[:2]

    changes = [{"item_id": "mover", "available": is_available} for is_available in (False, True, False)]
    client.fetch_body("/v1/items", changes)
    assert client.get_list("A", "category=c") == []


def test_cart_query_changes_no_state(client):
    list_before = client.get_list("A")
    assert recommend_for_cart(client, item_ids=["pan", "unknown", 7], top=2) == ["lid", "oil"]
    item_ids = set(recommend_for_cart(client, item_ids=["pan"], user_id="A", top=100, exclude=["oil"]))
    assert item_ids >= {"lid", *ITEM_IDS[10:]}
    assert item_ids.isdisjoint(["pan", "oil", *OWNED_BY_A])
    assert client.get_list("A") == list_before


def test_similar_items_follow_shared_buyers(client):
    assert get_item_ids(client.fetch_body("/v1/items/pan/similar")) == ["lid", "oil"]
    assert get_item_ids(client.fetch_body("/v1/items/pan/similar?exclude=lid")) == ["oil"]
    assert client.fetch_body("/v1/items/unknown/similar")["items"] == []


def test_unknown_user_gets_trending_items(client):
    items = client.fetch_body("/v1/users/stranger/recommendations")["items"]
    assert {item["reason"] for item in items} == {"trending"}


@pytest.mark.parametrize("user_id", ["a/b c?%2F", "{x}", "é,😀"])
def test_write_reaches_next_read_and_stream(client, user_id):
    """This holds for ids that need percent-encoding, and for an erasure."""
    with client.open_stream(f"user_id={quote(user_id)}") as messages:
        acknowledgement = client.fetch_body("/v1/purchases", make_undated_purchase(user_id, "pan"))
        assert acknowledgement == {"accepted": 1, "applied": True}
        assert client.get_list(user_id)[0] == "lid"
        assert get_item_ids(next(messages))[0] == "lid"

        client.fetch_body("/v1/purchases", {"type": "erase", "user_id": user_id})
        assert client.get_list(user_id) == client.get_list("stranger")
        tombstone = next(message for message in messages if "erased" in message)
        assert tombstone["user_id"] == user_id


def test_filtered_records_are_reported_and_not_stored(client):
    view = make_undated_purchase("browser", "pan") | {"event_type": "view"}
    guest_purchase = make_undated_purchase("till@SHOP.test", "pan")
    assert client.fetch_body("/v1/purchases", [view, guest_purchase, {"type": "erase", "user_id": "x"}]) == {
        "accepted": 1,
        "applied": True,
        "filtered": 2,
        "filter_reasons": {"not a purchase or a refund": 1, "no customer (a guest)": 1},
    }
    assert client.fetch_body("/v1/purchases", view)["accepted"] == 0
    for user_id in ("browser", "till@shop.test"):
        assert client.fetch_body(f"/dashboard/user?id={user_id}")["purchases"] == 0


def test_email_case_variants_reach_one_user(client):
    with client.open_stream("user_id=ANN.LEE@example.com") as messages:
        client.fetch_body("/v1/purchases", make_undated_purchase("Ann.Lee@Example.com", "pan"))
        assert next(messages)["user_id"] == "ann.lee@example.com"
    assert client.get_list("ann.LEE@example.com")[0] == "lid"
    assert "pan" not in recommend_for_cart(client, item_ids=["lid"], user_id="ANN.lee@example.com")
    assert client.fetch_body("/dashboard/user?id=Ann.Lee@Example.COM")["purchases"] == 1
    client.fetch_body("/v1/purchases", {"type": "erase", "user_id": "ANN.LEE@EXAMPLE.COM"})
    assert client.fetch_body("/dashboard/user?id=ann.lee@example.com")["purchases"] == 0


@pytest.mark.parametrize(
    "attribute",
    [b"[%b]" % b",".join([b"1e15"] * 60_000), b"[" * 98 + b"]" * 98, b'"%b"' % (b"x" * 999_800), b"9" * 4000],
    ids=["grows when encoded", "deepest", "largest", "long integer"],
)
def test_accepted_item_is_stored(client, attribute):
    template = (
        b' \n[{"item_id": "big", "launched_at": "2020-01-01", "categories": ["big"], "in_stock": true,'
        b' "attributes": {"a": %b}}]'
    )
    assert client.fetch_body("/v1/items", template % attribute) == {"accepted": 1, "applied": True}
    (item,) = client.fetch_body("/v1/users/A/recommendations?category=big")["items"]
    assert item["attributes"] == {"a": json.loads(attribute)}
    client.fetch_body("/v1/items", {"item_id": "big", "in_stock": False, "attributes": {"a": None}})
    assert client.get_list("A", "category=big") == []


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "expected_field"),
    [
        ("/v1/users/A/recommendations?top=0", None, 400, "top"),
        ("/v1/users/A/recommendations?top=101", None, 400, "top"),
        ("/v1/users/A/recommendations?limit=3", None, 400, "limit"),
        ("/v1/recommendations", {}, 400, "item_ids"),
        ("/v1/recommendations", {"item_ids": [None]}, 400, "item_ids[0]"),
        ("/v1/recommendations", {"item_ids": [], "categories": []}, 400, "categories"),
        ("/v1/stream?user=A", None, 400, "user"),
        ("/v1/recommendations", b"{", 400, "body"),
        ("/v1/purchases", [REJECTED_PURCHASE, {"user_id": "rejected"}], 400, "[1].item_id"),
        ("/v1/purchases", REJECTED_PURCHASE | {"timestamp": "soon"}, 400, "timestamp"),
        ("/v1/purchases", REJECTED_PURCHASE | {"type": "refnud"}, 400, "type"),
        ("/v1/purchases", b"[" * 100_000, 400, "body"),
        ("/v1/items", {"item_id": "x", "launched_at": "soon"}, 400, "launched_at"),
        ("/v1/items", {"item_id": "x", "in_stock": "maybe"}, 400, "in_stock"),
        ("/v1/items", b" " * 1_000_001, 413, "body"),
        ("/v1/stream?topic=purchases", None, 400, "topic"),
        ("/v1/purchases", None, 405, None),
        ("/nowhere", None, 404, None),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_invalid_request_returns_json_error(client, path, body, expected_status, expected_field):
    """The error names the field, and no part of the request is stored."""
    response = client.send_request(path, body)
    assert response.status == expected_status
    assert response.body["field"] == expected_field
    assert response.body["error"]
    assert client.fetch_body("/dashboard/user?id=rejected")["purchases"] == 0


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://shop.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "shop.example"},
    ],
    ids=str,
)
def test_cross_origin_request_is_forbidden(client, headers):
    for path, body in [
        ("/v1/users/A/recommendations", None),
        ("/v1/stream", None),
        ("/v1/purchases", make_undated_purchase("rejected", "x")),
    ]:
        response = client.send_request(path, body, headers)
        assert response.status == 403
        assert response.headers["Access-Control-Allow-Origin"] is None
