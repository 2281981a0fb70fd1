"""`GET /health`, which needs no API key."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from agerouter.server.context import ServerContext


def create_http_routes(_context: ServerContext) -> list[BaseRoute]:
    """Return the route of the health check."""
    return [Route("/health", _get_health)]


def _get_health(_request: Request) -> Response:
    return JSONResponse({"status": "ok"})
