"""`GET /v1/models`: the names that a client can send as `model`."""

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import BaseRoute, Route

from agerouter.server.authorization import check_authorization
from agerouter.server.context import ServerContext
from agerouter.server.errors import HttpError

AUTOMATIC_MODEL_NAMES = ("agerouter", "whisper-1")  # With these, the voice selects the route.


def create_http_routes(context: ServerContext) -> list[BaseRoute]:
    """Return the routes that list the models and that describe one model."""
    models = {
        name: {"id": name, "object": "model", "created": 0, "owned_by": "agerouter"}
        for name in (*AUTOMATIC_MODEL_NAMES, *context.route_names)
    }

    async def list_models(request: Request) -> Response:
        check_authorization(request, context.api_key)
        return JSONResponse({"object": "list", "data": list(models.values())})

    async def get_model(request: Request) -> Response:
        check_authorization(request, context.api_key)
        name = request.path_params["name"]
        if name not in models:
            raise HttpError(404, "model_not_found", f"choose from {', '.join(models)}", "model")
        return JSONResponse(models[name])

    return [Route("/v1/models", list_models), Route("/v1/models/{name}", get_model)]
