"""The state that the server's endpoints share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from agerouter.pipeline.router import Router
from agerouter.server import ServerLimits
from agerouter.types.decision import BASELINE_ROUTE


class ServerContext:
    """The router, configuration and thread pool of one server.

    Args:
        router: The router that transcribes all audio.
        limits: The resource limits.
        api_key: The key that clients must send, or None to serve only local clients.
        uses_context: The value of `context` for every request and session.

    Attributes:
        route_names: The routes that a client can select as its `model`.
    """

    def __init__(
        self, router: Router, limits: ServerLimits, api_key: str | None, uses_context: bool
    ) -> None:
        self.router = router
        self.limits = limits
        self.api_key = api_key
        self.uses_context = uses_context
        self.route_names = [BASELINE_ROUTE, *map(str, router.bundle.settings.group_routes)]
        # These threads only wait for the scheduler, so every request and session can have one.
        self._executor = ThreadPoolExecutor(limits.max_queue_size + limits.max_socket_count)

    async def run_in_thread[Result](self, function: Callable[[], Result]) -> Result:
        """Return the result of the blocking `function`, without blocking the event loop."""
        return await asyncio.wrap_future(self._executor.submit(function))
