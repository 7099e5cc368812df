"""The routes for operators: metrics, probes, specifications and the dashboard."""

import asyncio
from importlib.resources import files

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from freshrec.settings.app import AppSettings
from freshrec.web.overview import OverviewSampler
from freshrec.web.prometheus import create_registry
from freshrec.web.responses import make_json_response
from freshrec.web.route_table import ROUTE_TABLE_KEY, Access, Operation, RouteGroup, route
from freshrec.web.specs.asyncapi import build_asyncapi_document
from freshrec.web.specs.openapi import build_openapi_document
from freshrec.web.user_profile import build_user_profile
from streams.common.concurrency import cancel_tasks
from streams.queries.service import NotReadyError, Service

_PROBE_SCHEMA = {"type": "object", "properties": {"status": {"type": "string"}}}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
    "frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
)


class AdminRoutes(RouteGroup):
    """The routes that operators and their monitoring systems call."""

    def __init__(self, service: Service, settings: AppSettings) -> None:
        super().__init__(service, settings)
        self._registry = create_registry(service)
        self._overview_sampler = OverviewSampler(service)
        self._background_tasks: list[asyncio.Task[None]] = []
        static_paths = (files("freshrec.web") / "static").iterdir()
        self._static_files = {path.name: path.read_bytes() for path in static_paths if path.is_file()}

    async def on_startup(self, app: web.Application) -> None:
        """Start sampling the metrics for the dashboard."""
        self._background_tasks.append(asyncio.create_task(self._overview_sampler.run()))

    async def on_shutdown(self, app: web.Application) -> None:
        """Stop sampling the metrics."""
        await cancel_tasks(self._background_tasks)

    @route(
        "GET",
        "/metrics",
        access=Access.METRICS,
        operation=Operation("metrics", "For Prometheus.", "text/plain"),
    )
    async def get_metrics(self, _: web.Request) -> web.Response:
        """Return the metrics in Prometheus's text format."""
        body = generate_latest(self._registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    @route(
        "GET",
        "/healthz",
        access=Access.PUBLIC,
        operation=Operation("alive", "The process is alive.", _PROBE_SCHEMA),
    )
    async def check_liveness(self, _: web.Request) -> web.Response:
        """Return 200 whenever the event loop is running."""
        return make_json_response({"status": "alive"})

    @route(
        "GET",
        "/readyz",
        access=Access.PUBLIC,
        operation=Operation("ready", "The index has caught up.", _PROBE_SCHEMA),
    )
    async def check_readiness(self, _: web.Request) -> web.Response:
        """Return 200 once a replica has caught up with the log, and 503 until then."""
        if self._service.replica is None:
            raise NotReadyError
        return make_json_response({"status": "ready"})

    @route("GET", "/openapi.json", access=Access.PUBLIC)
    async def get_openapi_document(self, request: web.Request) -> web.Response:
        """Return the specification of the HTTP API."""
        routes = request.app[ROUTE_TABLE_KEY].values()
        return make_json_response(build_openapi_document(routes))

    @route("GET", "/asyncapi.json", access=Access.PUBLIC)
    async def get_asyncapi_document(self, _: web.Request) -> web.Response:
        """Return the specification of the Kafka topics, under their configured names."""
        return make_json_response(build_asyncapi_document(self._settings))

    @route("GET", "/", access=Access.PUBLIC, allow_cross_site=True)
    async def get_dashboard_page(self, _: web.Request) -> web.Response:
        """Return the dashboard's HTML. It contains no shop data, so other sites may link to it."""
        return self._make_static_response("index.html", "text/html")

    @route("GET", "/dashboard.js", access=Access.PUBLIC)
    async def get_dashboard_script(self, _: web.Request) -> web.Response:
        """Return the dashboard's JavaScript."""
        return self._make_static_response("dashboard.js", "text/javascript")

    @route("GET", "/dashboard.css", access=Access.PUBLIC)
    async def get_dashboard_stylesheet(self, _: web.Request) -> web.Response:
        """Return the dashboard's CSS."""
        return self._make_static_response("dashboard.css", "text/css")

    @route("GET", "/dashboard/overview", access=Access.READ)
    async def get_overview(self, _: web.Request) -> web.Response:
        """Return the dashboard's shop-wide data."""
        return make_json_response(self._overview_sampler.build_snapshot())

    @route("GET", "/dashboard/user", access=Access.READ)
    async def get_user_profile(self, request: web.Request) -> web.Response:
        """Return the dashboard's data for the user in the `id` query parameter."""
        replica = await self._service.get_current_replica()
        async with replica.guarded_ranker.lock() as locked:
            return make_json_response(
                build_user_profile(locked.index, locked.ranker, request.query.get("id", ""))
            )

    def _make_static_response(self, file_name: str, content_type: str) -> web.Response:
        return web.Response(
            body=self._static_files[file_name],
            content_type=content_type,
            charset="utf-8",
            headers={"Content-Security-Policy": _CONTENT_SECURITY_POLICY},
        )
