"""What applies to every request: access checks, JSON error responses and security headers."""

import hashlib
import hmac
import logging

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from pydantic import SecretStr

from freshrec.settings.http import WebSettings, is_loopback
from freshrec.web.models import MAX_BODY_BYTES, Problem
from freshrec.web.responses import RequestError, make_json_response
from freshrec.web.route_table import Access, RouteTable
from streams.queries.service import NotReadyError

_log = logging.getLogger(__name__)

_SECURITY_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Server": "freshrec",
}
_ERROR_HEADERS_BY_STATUS = {
    401: {"WWW-Authenticate": "Bearer"},
    503: {"Retry-After": "1"},
}


def create_auth_middleware(settings: WebSettings, route_table: RouteTable) -> Middleware:
    """Return a middleware that enforces the access in `route_table`, and turns every exception into JSON.

    If `settings` has no token, it serves only requests whose Host header is a loopback address.
    """
    write_digest = _hash_configured_token(settings.http_token)
    read_digest = _hash_configured_token(settings.http_read_token)
    metrics_digest = _hash_configured_token(settings.http_metrics_token)
    has_tokens = bool(settings.http_tokens)

    def check_token(request: web.Request, access: Access) -> None:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        request_digest = _hash_token(token.strip() if scheme.lower() == "bearer" else "")
        is_write_token = hmac.compare_digest(request_digest, write_digest)
        is_read_token = hmac.compare_digest(request_digest, read_digest)
        is_metrics_token = hmac.compare_digest(request_digest, metrics_digest)
        if not (is_write_token or is_read_token or is_metrics_token):
            raise RequestError(401, "Send a valid token, as: Authorization: Bearer TOKEN", "Authorization")
        if is_metrics_token and access is not Access.METRICS:
            raise RequestError(403, "This token may only read /metrics.", "Authorization")
        if is_read_token and access not in (Access.METRICS, Access.READ):
            raise RequestError(403, "This token may only read.", "Authorization")

    @web.middleware
    async def handle_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            # Use the matched route, so that another encoding of its path cannot bypass the checks.
            route = route_table.get(request.match_info.route)
            _check_origin(request, allow_cross_site=route is not None and route.allow_cross_site)
            access = _get_undeclared_access(request) if route is None else route.access
            if not has_tokens:
                _check_host(request)
            elif access is not Access.PUBLIC:
                check_token(request, access)
            return await handler(request)
        except Exception as error:
            return _make_error_response(request, error)

    return handle_request


async def add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
    """Set the headers that every `response` carries. This is an `on_response_prepare` callback."""
    response.headers.update(_SECURITY_HEADERS)


def _get_undeclared_access(request: web.Request) -> Access:
    """A 404 or 405 needs read access. A handler that bypassed the route table needs write access."""
    is_unmatched = request.match_info.http_exception is not None
    return Access.READ if is_unmatched else Access.WRITE


def _hash_token(token: str) -> bytes:
    """Digests have a fixed length, so the time to compare them does not reveal the length of `token`."""
    return hashlib.sha256(token.encode(errors="surrogateescape")).digest()


def _hash_configured_token(token: SecretStr | None) -> bytes:
    """Return the digest of `token`. If it is not set, return b"", which matches no digest."""
    return _hash_token(token.get_secret_value()) if token else b""


def _check_origin(request: web.Request, *, allow_cross_site: bool) -> None:
    """Reject a browser's request on behalf of another origin. `allow_cross_site` permits links."""
    origin = request.headers.get("Origin")
    is_cross_origin = origin is not None and origin.partition("://")[2] != request.headers.get("Host")
    is_cross_site = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
    if is_cross_origin or (is_cross_site and not allow_cross_site):
        raise RequestError(
            403, "Pages of other origins may not use this API. Call it from your server.", "Origin"
        )


def _check_host(request: web.Request) -> None:
    """Prevent DNS rebinding: a site whose name resolves to loopback would pass the origin check."""
    host = request.headers.get("Host", "localhost")
    if not host.endswith("]"):  # The colons of an IPv6 literal do not separate a port.
        host = host.rpartition(":")[0] or host
    if not is_loopback(host):
        raise RequestError(403, "Without a token, only localhost and loopback addresses are served.", "Host")


def _make_error_response(request: web.Request, error: Exception) -> web.Response:
    headers = {}
    match error:
        case RequestError():
            status = error.status
            problem = error.problem
        case NotReadyError():
            status = 503
            problem = Problem("The index has not caught up yet.", None)
        case web.HTTPRequestEntityTooLarge():
            status = 413
            problem = Problem(f"The body is over the limit of {MAX_BODY_BYTES:,} bytes.", "body")
        case web.HTTPException():
            status = error.status
            problem = Problem(f"{error.reason}. /openapi.json lists the routes.", None)
            if "Allow" in error.headers:
                headers["Allow"] = error.headers["Allow"]
        case ConnectionError() | web.RequestPayloadError():
            status = 400
            problem = Problem("The body could not be read.", "body")
        case _:
            _log.error("A request failed.", {"event": "http_error", "method": request.method}, exc_info=error)
            status = 500
            problem = Problem("Something went wrong. The server's log has the cause.", None)
    response = make_json_response(problem, status)
    response.headers.update(headers | _ERROR_HEADERS_BY_STATUS.get(status, {}))
    return response
