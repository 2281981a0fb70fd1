"""The errors that a user can act on. Each message names the cause and the remedy."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError

# Control characters, line separators, bidirectional overrides, surrogates and noncharacters.
UNPRINTABLE_PATTERN = re.compile(
    r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


class AgeRouterError(Exception):
    """The base class of every error that the command line prints without a traceback."""


class AudioError(AgeRouterError):
    """One recording cannot be used. The other recordings in its batch are unaffected."""


class ManifestError(AgeRouterError):
    """A manifest, or one row of it, cannot be used."""


class NoDataError(ManifestError):
    """A data set has no speaker of the group that a model is trained for."""


class BundleError(AgeRouterError):
    """A bundle is missing or corrupt, has a newer format, or lacks a requested component."""


class WriteError(BundleError, OSError):
    """An exported model cannot be written, for example because the disk is full."""


class ModelError(AgeRouterError):
    """A model's weights cannot be downloaded, read or moved to the device."""


class DownloadError(ModelError):
    """A model cannot be downloaded.

    Args:
        description: The cause of the failure.
        advice: The remedy, which applies only if the model is the bundle's base model.
    """

    def __init__(self, description: str, advice: str) -> None:
        super().__init__(description, advice)
        self.description = description
        self.advice = advice

    def __str__(self) -> str:
        return f"{self.description}, {self.advice}"


class RouteUnavailableError(ModelError):
    """A model that only some recordings need cannot be loaded. The others can still be decoded."""


class LanguageError(AgeRouterError):
    """A model does not support the requested language or task."""


class EndpointError(AgeRouterError):
    """A route's remote server is unreachable, timed out or rejected the request."""


@contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Guard the import of an optional dependency.

    Args:
        extra: The name of the package extra that installs the dependency.

    Raises:
        AgeRouterError: A module that the block imports is not installed.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise AgeRouterError(
            f"this needs the package {error.name}; install agerouter with its {extra!r} extra, "
            f"as `pip install '.[{extra}]'` in a clone"
        ) from None


def escape_unprintable(text: object, allowed_characters: str = "") -> str:
    """Escape each character that could control a terminal or make XML invalid.

    Args:
        text: The value to convert to a string.
        allowed_characters: Characters to leave unescaped, such as a newline.

    Returns:
        The string, with an escape sequence such as \\x1b for each unprintable character.
    """

    def escape_character(match: re.Match[str]) -> str:
        character = match[0]
        if character in allowed_characters:
            return character
        return ascii(character).strip("'")

    return UNPRINTABLE_PATTERN.sub(escape_character, str(text))


def format_validation_error(error: ValidationError) -> str:
    """Return the key, value and message of the first failure in `error`, on one line."""
    details = error.errors()[0]
    key = ".".join(map(str, details["loc"]))
    if isinstance(details["input"], dict):
        return f"{key}: {details['msg']}"
    return f"{key} = {details['input']!r}: {details['msg']}"
