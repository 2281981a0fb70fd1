"""Access control: an API key or, without one, only local clients."""

import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from agerouter.server.errors import HttpError


def check_authorization(connection: HTTPConnection, api_key: str | None) -> None:
    """Check that a request or a WebSocket handshake may use the server.

    Args:
        connection: The request or handshake.
        api_key: The server's key, or None if it has none.

    Raises:
        HttpError: The Bearer token is not `api_key` (401), or there is no key and the Host or
            Origin header is not a loopback address (403).
    """
    if api_key:
        scheme, _, token = connection.headers.get("authorization", "").partition(" ")
        is_token_valid = secrets.compare_digest(token.encode("latin-1"), api_key.encode())
        if scheme.lower() != "bearer" or not is_token_valid:
            raise HttpError(401, "invalid_api_key", "send the server's key as a Bearer token")
        return
    # Another site's page must not use a server without a key through the user's browser.
    host_url = f"//{connection.headers.get('host', '')}"
    origin_url = connection.headers.get("origin", "//localhost")
    if not (_is_loopback_url(host_url) and _is_loopback_url(origin_url)):
        message = "without a key, only 127.0.0.1 is served; start it with AGEROUTER_API_KEY"
        raise HttpError(403, "not_local", message)


def is_loopback(host: str | None) -> bool:
    """Return whether `host` is "localhost" or a loopback IP address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def _is_loopback_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname)
    except ValueError:
        return False
