"""The backend for a plain function, or for an object of an unknown library."""

from collections.abc import Sequence
from typing import Any, NoReturn

from agerouter.errors import AgeRouterError
from agerouter.integrations.base import HostBackend, HostCall, TimedResult
from agerouter.types.transcript import Transcript


class FunctionBackend(HostBackend):
    """Routes whole calls to the user's own models, as the host's result type is unknown."""

    can_convert_results = False

    @classmethod
    def matches_model(cls, model: Any) -> bool:
        return True

    def convert_result(self, transcript: Transcript, call: HostCall) -> NoReturn:
        raise create_result_type_error(self.host)

    def merge_results(self, timed_results: Sequence[TimedResult], duration: float) -> NoReturn:
        raise create_result_type_error(self.host)


def create_result_type_error(host: Any) -> AgeRouterError:
    """Return the error for a router or `turns` with a `host` whose results cannot be built."""
    return AgeRouterError(
        f"the result type of a {type(host).__name__} is unknown, so its results cannot be "
        "converted or merged; omit `turns`, and give a function as the model, like "
        "child=lambda audio: router.transcribe(audio).text"
    )
