"""Start the HTTP server only if an address is set, without importing it otherwise."""

from contextlib import AbstractAsyncContextManager, nullcontext

from freshrec.settings.app import AppSettings
from streams.pipeline.service_state import ServiceState


def serve_http_if_enabled(
    service: ServiceState, settings: AppSettings, address: str | None
) -> AbstractAsyncContextManager[str | None]:
    """Return `serve_http` on `address`, or a context manager that yields None if `address` is None."""
    if address is None:
        return nullcontext()
    from freshrec.web.server import serve_http  # This loads aiohttp and prometheus_client.

    return serve_http(service, settings, address)
