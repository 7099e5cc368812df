"""One declaration drives the router, the access check and the OpenAPI document."""

from pathlib import Path

import msgspec
import orjson
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from freshrec.settings.app import AppSettings
from freshrec.web.application import ROUTE_GROUPS, create_application, get_all_routes
from freshrec.web.responses import make_json_response
from freshrec.web.route_table import ROUTE_TABLE_KEY, Access, Operation, RouteGroup, route
from freshrec.web.specs.openapi import build_openapi_document
from streams.queries.local_subscriptions import LocalSubscriptions
from streams.queries.service import Service

OPENAPI_PATH = Path(__file__).parents[3] / "docs" / "specs" / "openapi.json"
WRITE_TOKEN = "write-token-0123456789"
READ_TOKEN = "read-token-0123456789"
METRICS_TOKEN = "metrics-token-0123456789"

# Repeats the declarations on purpose, so that a weaker access level fails a test.
EXPECTED_ACCESS = {
    ("GET", "/v1/users/{id}/recommendations"): Access.READ,
    ("POST", "/v1/recommendations"): Access.READ,
    ("GET", "/v1/items/{id}/similar"): Access.READ,
    ("POST", "/v1/purchases"): Access.WRITE,
    ("POST", "/v1/items"): Access.WRITE,
    ("GET", "/v1/stream"): Access.READ,
    ("GET", "/metrics"): Access.METRICS,
    ("GET", "/healthz"): Access.PUBLIC,
    ("GET", "/readyz"): Access.PUBLIC,
    ("GET", "/openapi.json"): Access.PUBLIC,
    ("GET", "/asyncapi.json"): Access.PUBLIC,
    ("GET", "/"): Access.PUBLIC,
    ("GET", "/dashboard.js"): Access.PUBLIC,
    ("GET", "/dashboard.css"): Access.PUBLIC,
    ("GET", "/dashboard/overview"): Access.READ,
    ("GET", "/dashboard/user"): Access.READ,
}


class Note(msgspec.Struct):
    note_id: str


class NoteRoutes(RouteGroup):
    """Two methods on one path, with different access."""

    @route("GET", "/notes/{id}", access=Access.READ, operation=Operation("getNote", "A note.", Note))
    async def get_note(self, request):
        return make_json_response(Note(request.match_info["id"]))

    @route("DELETE", "/notes/{id}", access=Access.WRITE, operation=Operation("deleteNote", "Deleted.", Note))
    async def delete_note(self, request):
        return make_json_response(Note(request.match_info["id"]))


def create_test_application(*extra_group_classes):
    settings = AppSettings(
        http_token=WRITE_TOKEN, http_read_token=READ_TOKEN, http_metrics_token=METRICS_TOKEN
    )
    return create_application(Service(LocalSubscriptions()), settings, (*ROUTE_GROUPS, *extra_group_classes))


def make_headers(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


async def get_statuses(client, method, path):
    """Return the statuses for no token, the read token and the write token."""
    statuses = []
    for token in (None, READ_TOKEN, WRITE_TOKEN):
        async with client.request(method, path, headers=make_headers(token)) as response:
            statuses.append(response.status)
    return statuses


@pytest.fixture
async def client():
    async with TestClient(TestServer(create_test_application(NoteRoutes))) as test_client:
        yield test_client


@pytest.mark.parametrize(("method", "path"), EXPECTED_ACCESS)
async def test_route_enforces_expected_access(client, method, path):
    anonymous_status, read_status, write_status = await get_statuses(client, method, path.format(id="A"))
    access = EXPECTED_ACCESS[method, path]
    assert (anonymous_status == 401) == (access is not Access.PUBLIC)
    assert read_status == (403 if access is Access.WRITE else write_status)
    assert write_status in (200, 400, 503)  # The request has no body, and the service has no replica.


@pytest.mark.parametrize(("method", "path"), EXPECTED_ACCESS)
async def test_metrics_token_opens_only_metrics(client, method, path):
    is_allowed = EXPECTED_ACCESS[method, path] is Access.PUBLIC or path == "/metrics"
    async with client.request(method, path.format(id="A"), headers=make_headers(METRICS_TOKEN)) as response:
        assert response.status in ((200, 503) if is_allowed else (403,))


async def test_one_declaration_adds_route_access_check_and_documentation(client):
    assert await get_statuses(client, "GET", "/notes/1") == [401, 200, 200]
    assert await get_statuses(client, "DELETE", "/notes/1") == [401, 403, 200]
    document = await (await client.get("/openapi.json")).json()
    assert list(document["paths"]["/notes/{id}"]) == ["get", "delete"]
    assert document["paths"]["/notes/{id}"]["get"]["parameters"][0]["name"] == "id"
    assert "Note" in document["components"]["schemas"]


async def test_percent_encoded_path_keeps_write_access():
    app = create_test_application()
    async with TestClient(TestServer(app)) as client:
        url = client.make_url("/").with_path("/v1/%70urchases", encoded=True)
        response = await client.session.post(url, headers=make_headers(READ_TOKEN))
        assert response.status == 403


async def test_path_parameter_may_contain_braces(client):
    response = await client.get("/notes/{a}", headers=make_headers(READ_TOKEN))
    assert await response.json() == {"note_id": "{a}"}


async def test_head_has_the_access_of_get(client):
    assert await get_statuses(client, "HEAD", "/healthz") == [200, 200, 200]
    assert await get_statuses(client, "HEAD", "/metrics") == [401, 200, 200]
    assert await get_statuses(client, "HEAD", "/v1/stream") == [401, 405, 405]


async def test_unmatched_request_needs_either_token(client):
    assert await get_statuses(client, "GET", "/unknown") == [401, 404, 404]
    assert await get_statuses(client, "GET", "/v1/purchases") == [401, 405, 405]


async def test_only_dashboard_page_allows_cross_site_link(client):
    headers = {"Sec-Fetch-Site": "cross-site"}
    statuses = [(await client.get(path, headers=headers)).status for path in ("/", "/healthz", "/unknown")]
    assert statuses == [200, 403, 403]


async def test_undeclared_handler_needs_write_token():
    async def handle_request(_):
        return web.Response()

    app = create_test_application()
    app.router.add_post("/undeclared", handle_request)
    async with TestClient(TestServer(app)) as client:
        assert await get_statuses(client, "POST", "/undeclared") == [401, 403, 200]


@pytest.mark.parametrize("arguments", [{}, {"access": None}, {"access": "write"}])
def test_declaration_requires_access_level(arguments):
    with pytest.raises(TypeError, match="access"):
        route("POST", "/notes", **arguments)


def test_duplicate_declaration_is_rejected():
    class DuplicateRoutes(RouteGroup):
        @route("POST", "/v1/purchases", access=Access.READ)
        async def add_purchases(self, _):
            return web.Response()

    with pytest.raises(ValueError, match="POST /v1/purchases is declared twice"):
        create_test_application(DuplicateRoutes)


def test_every_registered_route_is_declared():
    app = create_test_application()
    assert set(app.router.routes()) == set(app[ROUTE_TABLE_KEY])


async def test_served_and_generated_documents_equal_committed_document():
    expected = OPENAPI_PATH.read_bytes()
    generated = build_openapi_document(get_all_routes())
    assert orjson.dumps(generated, option=orjson.OPT_INDENT_2) + b"\n" == expected
    async with TestClient(TestServer(create_test_application())) as client:
        assert await (await client.get("/openapi.json")).json() == orjson.loads(expected)
