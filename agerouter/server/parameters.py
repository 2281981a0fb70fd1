"""The request parameters and response fields that uploads and realtime sessions share."""

import math
from collections.abc import Container
from typing import Annotated, Any

from pydantic import BaseModel, Field

from agerouter.errors import AgeRouterError
from agerouter.languages import require_language_code
from agerouter.server.errors import create_invalid_value_error


class RecognitionParameters(BaseModel):
    """A client's choice of model, language and vocabulary, under OpenAI's names."""

    model: str | None = None
    language: str | None = None
    languages: list[str] | None = Field(default=None, max_length=100)
    prompt: str | None = Field(default=None, max_length=100_000)
    keywords: list[Annotated[str, Field(max_length=200)]] | None = Field(
        default=None, max_length=500
    )

    def build_router_arguments(self, route_names: Container[str]) -> dict[str, Any]:
        """Return the keyword arguments for `Router.parse_options` and `Router.stream`.

        Args:
            route_names: The routes that `model` can select. Any other `model` is routed by voice.

        Raises:
            HttpError: A language is invalid.
        """
        try:
            for language in (self.language, *(self.languages or ())):
                require_language_code(language or None)
        except AgeRouterError as error:
            raise create_invalid_value_error(str(error), "language") from None
        return {
            "route": self.model if (self.model or "") in route_names else None,
            "language": self.language or None,
            "languages": self.languages or (),
            "initial_prompt": self.prompt,
            "hotwords": ", ".join(self.keywords or ()),
        }


def format_usage(audio_seconds: float) -> dict[str, object]:
    """Return OpenAI's `usage` object, with `audio_seconds` rounded up."""
    return {"type": "duration", "seconds": math.ceil(audio_seconds)}
