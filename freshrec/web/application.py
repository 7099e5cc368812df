"""Assemble the aiohttp application from the route groups and the middleware."""

from collections.abc import Sequence

from aiohttp import web

from freshrec.settings.app import AppSettings
from freshrec.web.admin_routes import AdminRoutes
from freshrec.web.api_routes import ApiRoutes
from freshrec.web.middleware import add_security_headers, create_auth_middleware
from freshrec.web.models import MAX_BODY_BYTES
from freshrec.web.route_table import ROUTE_TABLE_KEY, Route, RouteGroup, register_routes
from freshrec.web.sse import EventStreamRoutes
from streams.pipeline.service_state import ServiceState

# The OpenAPI document lists the routes in this order.
ROUTE_GROUPS: tuple[type[RouteGroup], ...] = (ApiRoutes, EventStreamRoutes, AdminRoutes)


def get_all_routes() -> list[Route]:
    """Return the declarations of `ROUTE_GROUPS`, without creating an application."""
    return [declaration for group_class in ROUTE_GROUPS for declaration in group_class.get_routes()]


def create_application(
    service: ServiceState, settings: AppSettings, group_classes: Sequence[type[RouteGroup]] = ROUTE_GROUPS
) -> web.Application:
    """Return an application that serves the routes of `group_classes` from `service`."""
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    groups = [group_class(service, settings) for group_class in group_classes]
    route_table = register_routes(app.router, groups)
    app[ROUTE_TABLE_KEY] = route_table
    app.middlewares.append(create_auth_middleware(settings, route_table))
    app.on_response_prepare.append(add_security_headers)
    for group in groups:
        app.on_startup.append(group.on_startup)
        app.on_shutdown.append(group.on_shutdown)
    return app
