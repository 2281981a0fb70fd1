"""Assembly and start-up of the server."""

import logging
import socket

import uvicorn
from starlette.applications import Starlette
from starlette.requests import HTTPConnection
from starlette.responses import Response

from agerouter.errors import AgeRouterError
from agerouter.pipeline.router import Router
from agerouter.server import ServerLimits
from agerouter.server.authorization import is_loopback
from agerouter.server.context import ServerContext
from agerouter.server.endpoints import health, models, realtime, transcriptions
from agerouter.server.errors import EXPECTED_ERROR_TYPES, build_error_response

log = logging.getLogger(__name__)

ENDPOINT_MODULES = (transcriptions, realtime, models, health)


def run_server(
    router: Router,
    host: str,
    port: int,
    limits: ServerLimits,
    api_key: str | None,
    uses_context: bool,
) -> None:
    """Serve until the process receives SIGINT or SIGTERM.

    Args:
        router: The router that transcribes all audio.
        host: The address to listen on.
        port: The port to listen on, or 0 for any free port.
        limits: The resource limits.
        api_key: The key that clients must send. Only a loopback `host` may have none.
        uses_context: Whether a speaker's other speech in one request or session is their context.

    Raises:
        AgeRouterError: `host` needs a key, the port is unavailable, or a model cannot be loaded.
    """
    if not api_key and not is_loopback(host):
        raise AgeRouterError(
            f"host {host!r} is reachable from other machines, so it needs a key; "
            "set AGEROUTER_API_KEY to a long secret"
        )
    is_ipv6 = ":" in host
    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise AgeRouterError(
            f"cannot listen on {host}:{port} ({error}); try another --port"
        ) from None
    router.preload()  # A missing model must fail the start-up, and not a request.
    url_host = f"[{host}]" if is_ipv6 else host
    log.info("serving at http://%s:%d/v1", url_host, listener.getsockname()[1])
    make_server(router, limits, api_key, uses_context).run([listener])


def make_server(
    router: Router, limits: ServerLimits, api_key: str | None = None, uses_context: bool = True
) -> uvicorn.Server:
    """Return a server that is not yet listening. The arguments are those of `run_server`."""
    config = uvicorn.Config(
        _make_app(ServerContext(router, limits, api_key, uses_context)),
        log_level="warning",
        ws_max_size=round(limits.max_message_mb * 1e6),
        ws_ping_interval=None,  # A client's pong would be queued behind its audio.
        ws_per_message_deflate=False,
        timeout_graceful_shutdown=limits.shutdown_timeout_seconds,
    )
    return uvicorn.Server(config)


def _make_app(context: ServerContext) -> Starlette:
    http_routes = []
    for module in ENDPOINT_MODULES:
        http_routes.extend(module.create_http_routes(context))
    # Starlette logs only the errors that reach the handler for `Exception`.
    exception_handlers = dict.fromkeys((*EXPECTED_ERROR_TYPES, Exception), _handle_error)
    return Starlette(routes=http_routes, exception_handlers=exception_handlers)


def _handle_error(_connection: HTTPConnection, error: Exception) -> Response:
    return build_error_response(error)
