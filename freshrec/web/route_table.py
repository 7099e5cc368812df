"""Route declarations: the single source for the router, the access check and the OpenAPI document.

To add a route, add a method to a `RouteGroup` and decorate it:

    @route("GET", "/v1/items/{id}", access=Access.READ, operation=Operation("getItem", "An item.", Item))
    async def get_item(self, request: web.Request) -> web.Response: ...
"""

import enum
import re
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

from aiohttp import web

from freshrec.settings.app import AppSettings
from streams.queries.service import Service

Method = Literal["GET", "POST", "PUT", "PATCH", "DELETE"]
JsonSchema = dict[str, Any]

_PATH_PARAMETER_PATTERN = re.compile(r"\{(\w+)\}")
_ROUTES_ATTRIBUTE = "_declared_routes"


class Access(enum.Enum):
    """The token that a route requires. It applies only if the server has a token."""

    PUBLIC = enum.auto()  # none
    METRICS = enum.auto()  # any token
    READ = enum.auto()  # `http_read_token` or `http_token`
    WRITE = enum.auto()  # `http_token` only


class QueryParameter(NamedTuple):
    """An optional parameter in the query string."""

    name: str
    schema: JsonSchema
    description: str


@dataclass(frozen=True)
class Operation:
    """What the OpenAPI document says about a route. Models are msgspec Structs."""

    operation_id: str
    summary: str
    response: type | JsonSchema | str  # the model or schema of a JSON body, or else a media type
    _: KW_ONLY
    query_parameters: tuple[QueryParameter, ...] = ()
    request_model: type | None = None
    # For ingest routes: the body is one such event or an array of them, and the status may be 202.
    event_model: type | None = None


@dataclass(frozen=True, eq=False)  # Hashed by identity, because schemas are dicts.
class Route:
    """One method on one path. The fields are the arguments of `route`."""

    method: Method
    path: str
    access: Access
    operation: Operation | None
    allow_head: bool
    allow_cross_site: bool

    @property
    def path_parameters(self) -> list[str]:
        """The names in braces in `path`."""
        return _PATH_PARAMETER_PATTERN.findall(self.path)


def route[Handler: Callable[..., Any]](
    method: Method,
    path: str,
    *,
    access: Access,
    operation: Operation | None = None,
    allow_head: bool = True,
    allow_cross_site: bool = False,
) -> Callable[[Handler], Handler]:
    """Declare that a method of a `RouteGroup` handles `method` on `path`. The handler is not wrapped.

    Args:
        method: The HTTP method.
        path: The URL path, in which `{name}` matches one segment.
        access: The token that the route requires. It has no default, so that it cannot be forgotten.
        operation: The route's entry in the OpenAPI document, or None to leave it out.
        allow_head: Whether a GET route also handles HEAD.
        allow_cross_site: Whether a page of another site may link to the route.
    """
    if not isinstance(access, Access):
        raise TypeError(f"access of {method} {path} must be an Access member, not {access!r}.")
    declaration = Route(method, path, access, operation, allow_head, allow_cross_site)

    def decorate(handler: Handler) -> Handler:
        setattr(handler, _ROUTES_ATTRIBUTE, (declaration, *getattr(handler, _ROUTES_ATTRIBUTE, ())))
        return handler

    return decorate


class RouteGroup:
    """The base class of related handlers and their shared state. A server has one instance of each."""

    def __init__(self, service: Service, settings: AppSettings) -> None:
        self._service = service
        self._settings = settings

    @classmethod
    def get_routes(cls) -> dict[Route, str]:
        """Return the routes declared in this class's own body, in order, with their handlers' names."""
        return {
            declaration: name
            for name, member in vars(cls).items()
            for declaration in getattr(member, _ROUTES_ATTRIBUTE, ())
        }

    async def on_startup(self, app: web.Application) -> None:
        """Start background tasks. It is called before `app` accepts connections."""

    async def on_shutdown(self, app: web.Application) -> None:
        """Cancel background tasks. It is called once `app` has stopped accepting connections."""


# Maps each of aiohttp's routes to its declaration. A GET route and its HEAD route share one.
RouteTable = dict[web.AbstractRoute, Route]
ROUTE_TABLE_KEY = web.AppKey("route_table", RouteTable)


def register_routes(router: web.UrlDispatcher, groups: Iterable[RouteGroup]) -> RouteTable:
    """Add the routes of `groups` to `router`. Raise `ValueError` if a method and path are declared twice."""
    route_table: RouteTable = {}
    for group in groups:
        for declaration, handler_name in group.get_routes().items():
            _check_not_registered(declaration, route_table)
            handler = getattr(group, handler_name)
            # aiohttp's default pattern excludes braces, which an id may contain.
            resource = router.add_resource(_PATH_PARAMETER_PATTERN.sub(r"{\1:[^/]+}", declaration.path))
            route_table[resource.add_route(declaration.method, handler)] = declaration
            if declaration.method == "GET" and declaration.allow_head:
                route_table[resource.add_route("HEAD", handler)] = declaration
    return route_table


def _check_not_registered(declaration: Route, route_table: RouteTable) -> None:
    """aiohttp detects only consecutive duplicates, and otherwise uses the first, whatever its access."""
    for registered in route_table.values():
        if (registered.method, registered.path) == (declaration.method, declaration.path):
            raise ValueError(f"{declaration.method} {declaration.path} is declared twice.")
