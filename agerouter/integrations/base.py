"""The interface of a host library, and the record of one call to a host."""

import abc
import inspect
import io
import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from agerouter.audio import AudioSource
from agerouter.errors import AgeRouterError
from agerouter.languages import find_language_code
from agerouter.types.span import Samples
from agerouter.types.transcript import Transcript

SAMPLE_RATE_KEYS = ("sampling_rate", "sample_rate", "sr")
ARRAY_KEYS = ("raw", "array", "waveform")
AUDIO_PARAMETER_NAMES = ("audio", "inputs", "file")

type SpeakerLookup = Callable[[float, float], str]  # who spoke from a start to an end, in seconds


class TimedResult(NamedTuple):
    """The result for one part of a recording, in the host's own type."""

    start: float  # seconds from the start of the recording; `result` is timed from here
    result: Any


class HostBackend(abc.ABC):
    """How one library's models are called, and how their results are built.

    A subclass must implement `matches_model`, `convert_result` and `merge_results`. The other
    methods suit a host that takes the audio first and its options by name.

    Attributes:
        host: The user's model.
        can_convert_results: Whether `convert_result` and `merge_results` work.
        export_format: The format of `agerouter export` that the library loads. A backend that
            sets it also implements `get_encoder_width` and `load_export`, for `child_model`.
    """

    can_convert_results: ClassVar[bool] = True
    export_format: ClassVar[str | None] = None

    def __init__(self, host: Any) -> None:
        self.host = host

    @classmethod
    @abc.abstractmethod
    def matches_model(cls, model: Any) -> bool:
        """Return whether `model` is from this library, without importing the library."""

    @abc.abstractmethod
    def convert_result(self, transcript: Transcript, call: "HostCall") -> Any:
        """Return a router's `transcript` in the type that the host would return for `call`."""

    @abc.abstractmethod
    def merge_results(self, timed_results: Sequence[TimedResult], duration: float) -> Any:
        """Merge the results for consecutive parts of a recording of `duration` seconds."""

    def label_speakers(self, result: Any, find_speaker: SpeakerLookup) -> Any:
        """Return `result` with a speaker for each timed part, if the host's type can hold one."""
        return result

    @property
    def device(self) -> str:
        """The device on which the age classifier runs."""
        return "auto"

    @property
    def is_english_only(self) -> bool:
        """Whether the host implies English, so that no language is detected."""
        return False

    @property
    def accepts_language(self) -> bool:
        """Whether `replace_language` can pass a language to the host."""
        return "language" in self.parameter_names

    @property
    def parameter_names(self) -> list[str]:
        """The parameters of the host's entry point; empty if it has no signature."""
        try:
            return list(get_signature(get_entry_point(self.host)).parameters)
        except (TypeError, ValueError):
            return []

    def resolve_options(self, call: "HostCall") -> Mapping[str, Any]:
        """Return every argument of `call` by name, including the host's defaults."""
        arguments = call.bind_arguments()
        return call.kwargs if arguments is None else arguments

    def replace_language(self, call: "HostCall", language: str) -> "HostCall":
        """Return a copy of `call` that passes the language code `language`."""
        positional_names = self.parameter_names[: len(call.args)]
        if "language" not in positional_names:
            return replace(call, kwargs=call.kwargs | {"language": language})
        args = list(call.args)
        args[positional_names.index("language")] = language
        return replace(call, args=tuple(args))

    def needs_word_timestamps(self, options: Mapping[str, Any]) -> bool:
        """Return whether `options`, from `resolve_options`, request word times."""
        return bool(options.get("word_timestamps"))

    def create_input(self, samples: Samples) -> Any:
        """Return the 16 kHz `samples` in the form that the host accepts."""
        return samples

    def is_batch(self, host_input: Any) -> bool:
        """Return whether the host returns a list for `host_input`, with a result for each item."""
        return False

    def is_lazy_batch(self, host_input: Any) -> bool:
        """Return whether the host returns an iterator of results for `host_input`."""
        return False

    def get_batch_size(self, call: "HostCall") -> int:
        """Return the number of items that the host reads at once from a lazy batch."""
        return 1

    @classmethod
    def can_load_export(cls, model: Any) -> bool:
        """Return whether `load_export` can load a Whisper that is called like `model`."""
        return cls.export_format is not None and cls.matches_model(model)

    def get_encoder_width(self) -> int:
        """Return the width of the host's Whisper encoder, which identifies its size."""
        raise NotImplementedError

    def load_export(self, path: Path, loader_options: Mapping[str, Any]) -> Any:
        """Load an exported Whisper with the host's device, precision and settings.

        Args:
            path: The file or directory, in `export_format`.
            loader_options: Arguments for the library's loader, which override the host's.

        Returns:
            A model that is called like the host.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class HostCall:
    """The arguments of one call to the host of `backend`."""

    backend: HostBackend
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def input(self) -> Any:
        """The audio argument, as the user passed it."""
        if self.args:
            return self.args[0]
        return self.kwargs.get(self._input_name)

    @property
    def options(self) -> Mapping[str, Any]:
        """Every argument by name, including the host's defaults."""
        return self.backend.resolve_options(self)

    @property
    def language(self) -> str | None:
        """The language that the call or the host sets, as a code if it is recognised."""
        if self.backend.is_english_only:
            return "en"
        options = self.options
        if options.get("multilingual"):  # the host detects the language of each segment
            return "any"
        if not options.get("language"):
            return None
        language = str(options["language"])
        return find_language_code(language.strip("<|>")) or language

    @property
    def _input_name(self) -> str:
        first_parameter = self.backend.parameter_names[:1]
        for name in (*first_parameter, *AUDIO_PARAMETER_NAMES):
            if name in self.kwargs:
                return name
        return "audio"

    def call_model(self, model: Any) -> Any:
        """Call `model` with these arguments, and return its result."""
        return get_entry_point(model)(*self.args, **self.kwargs)

    def bind_arguments(self) -> dict[str, Any] | None:
        """Return the arguments by name with defaults, or None if they do not fit the signature."""
        try:
            signature = get_signature(get_entry_point(self.backend.host))
            bound_arguments = signature.bind(*self.args, **self.kwargs)
        except (TypeError, ValueError):  # the host raises its own error when it is called
            return None
        bound_arguments.apply_defaults()
        return bound_arguments.arguments | self.kwargs

    def replace_input(self, host_input: Any) -> Self:
        """Return a copy with `host_input` as the audio argument."""
        if self.args:
            return replace(self, args=(host_input, *self.args[1:]))
        return replace(self, kwargs=self.kwargs | {self._input_name: host_input})

    def apply_default_language(self, language: str) -> "HostCall":
        """Return a copy that passes `language`, or this call if it already sets a language."""
        if self.options.get("language"):
            return self
        return self.backend.replace_language(self, language)

    def buffer_input(self) -> Self:
        """Read an unseekable stream into memory, so that the host can read it after the router."""
        stream = self.input
        if not hasattr(stream, "read"):
            return self
        if hasattr(stream, "seekable") and stream.seekable():
            return self
        return self.replace_input(io.BytesIO(stream.read()))

    def extract_audio(self, default_sample_rate: float) -> tuple[AudioSource, float]:
        """Return the audio in a form that a router reads, and its sample rate if it is an array.

        Args:
            default_sample_rate: The rate in Hz, if neither the input nor the call states one.
        """
        audio = self.input
        sample_rate = _find_first_value(self.options, SAMPLE_RATE_KEYS)
        if isinstance(audio, Mapping):
            sample_rate = _find_first_value(audio, SAMPLE_RATE_KEYS)
            audio = _find_first_value(audio, ARRAY_KEYS)
        elif isinstance(audio, tuple) and len(audio) == 2:
            if isinstance(audio[0], numbers.Real):  # Gradio's order
                sample_rate, audio = audio
            else:  # soundfile's order
                audio, sample_rate = audio
        elif hasattr(audio, "get_all_samples"):  # a decoder from the datasets library
            decoded_audio = audio.get_all_samples()
            sample_rate = decoded_audio.sample_rate
            audio = decoded_audio.data
        if is_from_package(audio, "torch"):
            audio = audio.detach().cpu().float().numpy()
        return audio, sample_rate or default_sample_rate


def is_from_package(value: Any, package: str) -> bool:
    """Return whether `package` defines the class of `value` or a base, without importing it."""
    # Unlike type(), __class__ sees through the proxy that `wrap` returns.
    return any(base.__module__.partition(".")[0] == package for base in value.__class__.__mro__)


def select_classifier_device(host_device: str) -> str:
    """Return `host_device` if it is a GPU that torch can use, or else "cpu"."""
    import torch

    if host_device.startswith("cuda") and torch.cuda.is_available():
        return host_device
    return "cpu"


def get_entry_point(model: Any) -> Callable[..., Any]:
    """Return the `transcribe` method of `model`, or `model` itself if it has none.

    Raises:
        AgeRouterError: If that is not callable.
    """
    entry_point = getattr(model, "transcribe", model)
    if not callable(entry_point):
        raise AgeRouterError(
            f"cannot route to {model!r}, which is not callable and has no transcribe method; "
            "give a loaded model, a pipeline or a function that takes audio"
        )
    return entry_point


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature without evaluating annotations, whose names may be undefined."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _find_first_value(mapping: Mapping[str, Any], keys: Sequence[str]) -> Any:
    for key in keys:
        if mapping.get(key) is not None:
            return mapping[key]
    return None
