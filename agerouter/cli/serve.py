"""The `serve` command."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Annotated

from typer import BadParameter, Option

import agerouter
from agerouter.cli import options, whisper_options
from agerouter.errors import require_extra
from agerouter.server import ServerLimits

DEFAULT_LIMITS = ServerLimits()


def serve_api(
    host: Annotated[
        str, Option(help="The address to listen on. Any but a loopback address needs a key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="AGEROUTER_API_KEY", help="The key that clients must send.")
    ] = None,
    max_upload_mb: Annotated[float, Option(min=0)] = DEFAULT_LIMITS.max_upload_mb,
    max_minutes: Annotated[
        float, Option(min=0, help="The maximum duration of one recording.")
    ] = DEFAULT_LIMITS.max_audio_minutes,
    max_queue: Annotated[
        int, Option(min=1, help="The maximum number of open requests.")
    ] = DEFAULT_LIMITS.max_queue_size,
    max_sockets: Annotated[
        int, Option(min=0, help="The maximum number of live sessions.")
    ] = DEFAULT_LIMITS.max_socket_count,
    shutdown_timeout: Annotated[
        int, Option(min=0, help="Seconds that open requests get after SIGTERM or Ctrl-C.")
    ] = DEFAULT_LIMITS.shutdown_timeout_seconds,
    endpoint: Annotated[
        list[str] | None,
        Option(
            metavar="ROUTE=URL",
            help="Send a route to another OpenAI-style server. Its key is AGEROUTER_ROUTE_KEY.",
        ),
    ] = None,
    endpoint_model: Annotated[
        list[str] | None,
        Option(
            metavar="ROUTE=NAME",
            help="The model to request from that server.",
            show_default="whisper-1",
        ),
    ] = None,
    endpoint_timeout: Annotated[
        float, Option(min=0.1, help="Seconds to wait for that server.")
    ] = 120,
    bundle: options.BundleName = None,
    classifier: options.ClassifierName = None,
    groups: options.Groups = None,
    context: options.Context = True,
    base_model: options.BaseModel = None,
    fallback_model: options.FallbackModel = None,
    device: options.Device = "auto",
    full_window: options.FullWindow = False,
    threads: whisper_options.ThreadCount = 0,
) -> None:
    """Serve OpenAI's transcription API."""
    with require_extra("serve"):
        from agerouter.server.app import run_server

    whisper_options.set_thread_count(threads)
    endpoints = _create_endpoints(endpoint or [], endpoint_model or [], endpoint_timeout)
    router = agerouter.load(
        bundle,
        device=device,
        classifier=classifier,
        base_model=base_model,
        groups=groups,
        short_windows=not full_window,
        fallback_model=fallback_model,
        routes=endpoints,
    )
    limits = ServerLimits(
        max_upload_mb=max_upload_mb,
        max_audio_minutes=max_minutes,
        max_queue_size=max_queue,
        max_socket_count=max_sockets,
        shutdown_timeout_seconds=shutdown_timeout,
    )
    run_server(router, host, port, limits, api_key, context)


def _create_endpoints(
    url_arguments: Sequence[str], model_arguments: Sequence[str], timeout_seconds: float
) -> dict[str, agerouter.Endpoint]:
    urls = _parse_route_values(url_arguments)
    model_names = _parse_route_values(model_arguments)
    routes_without_url = model_names.keys() - urls.keys()
    if routes_without_url:
        raise BadParameter(f"the {min(routes_without_url)} route has a model but no --endpoint")
    endpoints = {}
    for route, url in urls.items():
        model_name = model_names.get(route, agerouter.Endpoint.model)
        api_key = os.environ.get(f"AGEROUTER_{route.upper()}_KEY")
        endpoints[route] = agerouter.Endpoint(url, model_name, api_key, timeout_seconds)
    return endpoints


def _parse_route_values(arguments: Sequence[str]) -> dict[str, str]:
    """Map each route's name to its value, from arguments of the form ROUTE=VALUE."""
    values = {}
    for argument in arguments:
        route, _, value = argument.partition("=")
        if not route.isalpha() or not value:
            # The argument is not quoted, as a URL may contain a password.
            raise BadParameter("name the route first, like child=http://127.0.0.1:8001/v1")
        values[route.lower()] = value
    return values
