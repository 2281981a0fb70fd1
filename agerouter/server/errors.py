"""Error responses in the format of OpenAI's API."""

import logging

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from agerouter.errors import (
    AudioError,
    EndpointError,
    LanguageError,
    RouteUnavailableError,
    format_validation_error,
)

log = logging.getLogger(__name__)

MAX_MESSAGE_LENGTH = 300  # This bounds a message that quotes a client's value.


class HttpError(Exception):
    """An error that is reported to the client.

    Args:
        status: The HTTP status code.
        code: The machine-readable error code.
        message: The cause and the remedy.
        param: The name of the invalid request parameter, if there is one.
    """

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        error_type = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.details = {"message": message, "type": error_type, "param": param, "code": code}


# These are the errors that `convert_to_http_error` does not treat as a failure of the server.
EXPECTED_ERROR_TYPES = (
    HttpError,
    HTTPException,
    AudioError,
    LanguageError,
    EndpointError,
    RouteUnavailableError,
    ClientDisconnect,
)


def convert_to_http_error(error: BaseException) -> HttpError:
    """Return the client's view of `error`. An unexpected error gets status 500 and no details."""
    match error:
        case HttpError():
            return error
        case HTTPException():
            return HttpError(error.status_code, "invalid_request", error.detail)
        case AudioError():
            return HttpError(400, "invalid_audio", str(error), "file")
        case LanguageError():
            return HttpError(400, "invalid_value", str(error), "language")
        case EndpointError():
            return HttpError(502, "endpoint_failed", str(error))
        case RouteUnavailableError():
            log.error("%s", error)
            message = "the model that this audio needs cannot be loaded; see the server's log"
            return HttpError(503, "model_unavailable", message)
        case ClientDisconnect():
            return HttpError(400, "invalid_form", "the client disconnected during the upload")
    return HttpError(500, "server_error", "the server failed; see its log for the cause")


def convert_validation_error(error: ValidationError) -> HttpError:
    """Return an error with status 400 that names the first invalid parameter in `error`."""
    location = error.errors()[0]["loc"]
    param = ".".join(name for name in location if isinstance(name, str))
    return create_invalid_value_error(format_validation_error(error), param)


def create_invalid_value_error(message: str, param: str) -> HttpError:
    """Return an error with status 400 for `param`. A long `message` keeps only its end."""
    return HttpError(400, "invalid_value", message[-MAX_MESSAGE_LENGTH:], param)


def build_error_response(error: Exception) -> Response:
    """Return the JSON response that reports `error`."""
    http_error = convert_to_http_error(error)
    headers = {"Retry-After": "1"} if http_error.status == 429 else None
    return JSONResponse({"error": http_error.details}, http_error.status, headers)
