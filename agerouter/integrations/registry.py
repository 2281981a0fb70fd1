"""The supported host libraries. A library itself is imported only when its model is used."""

from typing import Any

from agerouter.integrations.base import HostBackend
from agerouter.integrations.faster_whisper import FasterWhisperBackend
from agerouter.integrations.function import FunctionBackend
from agerouter.integrations.openai_whisper import OpenAIWhisperBackend
from agerouter.integrations.transformers import TransformersBackend
from agerouter.integrations.whisperx import WhisperXBackend

# The first match is used, so a library precedes those whose classes it extends.
HOST_BACKENDS: tuple[type[HostBackend], ...] = (
    WhisperXBackend,
    OpenAIWhisperBackend,
    FasterWhisperBackend,
    TransformersBackend,
)


def create_host_backend(host: Any) -> HostBackend:
    """Return the backend for the library of `host`, or a `FunctionBackend` if none matches."""
    for backend_class in HOST_BACKENDS:
        if backend_class.matches_model(host):
            return backend_class(host)
    return FunctionBackend(host)
