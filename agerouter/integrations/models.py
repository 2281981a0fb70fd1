"""The models between which a wrapped pipeline routes, and their `Recognizer` for evaluation."""

import math
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import soundfile

from agerouter.integrations.base import (
    AUDIO_PARAMETER_NAMES,
    HostCall,
    get_entry_point,
    get_signature,
)
from agerouter.integrations.results import extract_text
from agerouter.pipeline.diarizers import MAX_TURN_PAUSE_SECONDS
from agerouter.pipeline.router import Router
from agerouter.types.chunking import ChunkingConfig
from agerouter.types.decoding import DecodingOptions
from agerouter.types.hypothesis import AudioChunk, Hypothesis
from agerouter.types.span import SAMPLE_RATE, Samples

# The attribute in which a model from `child_model` carries its `Route`.
ROUTE_ATTRIBUTE = "agerouter_route"
# The host's options that are passed on to any router, and to one whose engine has a beam search.
PROMPT_OPTION_NAMES = ("initial_prompt", "hotwords")
SEARCH_OPTION_NAMES = (
    "beam_size",
    "best_of",
    "patience",
    "temperature",
    "condition_on_previous_text",
)
# `evaluate` processes many clips concurrently, and few hosts are thread-safe.
_evaluation_lock = threading.Lock()


class LazyModel:
    """A router or a user's model, which a loader function may supply on first use."""

    def __init__(self, model_or_loader: Any, *, is_host: bool = False) -> None:
        """Store `model_or_loader`. With `is_host`, it is never treated as a loader.

        Raises:
            AgeRouterError: If `model_or_loader` cannot be called.
        """
        get_entry_point(model_or_loader)
        self._model_or_loader = model_or_loader
        self._is_host = is_host
        self._is_loaded = is_host or not _is_loader(model_or_loader)
        self._load_lock = threading.Lock()

    def load_model(self) -> Any:
        """Return the model. A loader is called once, even from several threads."""
        with self._load_lock:
            if not self._is_loaded:
                self._model_or_loader = self._model_or_loader()
                self._is_loaded = True
            return self._model_or_loader

    def needs_explicit_language(self) -> bool:
        """Return whether the model is fine-tuned by agerouter, which loads it.

        Such a model could detect a language that it was not trained on.
        """
        if self._is_host:
            return False
        model = self.load_model()
        return isinstance(model, Router) or hasattr(model, ROUTE_ATTRIBUTE)

    def run_call(self, call: HostCall, route: str, samples: Samples | None) -> Any:
        """Return the model's result for `call`, in the host's type.

        Args:
            call: The call, which a user's model receives unchanged.
            route: The name of the route that a router uses.
            samples: The call's audio at 16 kHz, which only a router needs.
        """
        model = self.load_model()
        if not isinstance(model, Router):
            return call.call_model(model)
        assert samples is not None
        transcript = model.transcribe(samples, route=route, **_select_router_options(call, model))
        return call.backend.convert_result(transcript, call)


@dataclass(frozen=True)
class HostRecognizer:
    """A `Recognizer` that sends each chunk to `model`, with the arguments of `call`."""

    call: HostCall
    model: LazyModel
    route: str
    # A change to a user's model cannot be detected, so its cached results last for one run.
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    chunking_config = ChunkingConfig(max_seconds=math.inf, max_pause_seconds=MAX_TURN_PAUSE_SECONDS)

    def get_cache_key(self, chunk: AudioChunk) -> object:
        """Return a key that is unique to this recogniser."""
        return self.run_id

    def transcribe_chunks(
        self, chunks: Sequence[AudioChunk], decoding: DecodingOptions
    ) -> Iterator[Hypothesis]:
        """Return the text of each chunk. The options of `call` apply, and not `decoding`."""
        with _evaluation_lock:
            hypotheses = [Hypothesis(self._transcribe_chunk(chunk), []) for chunk in chunks]
        return iter(hypotheses)

    def _transcribe_chunk(self, chunk: AudioChunk) -> str:
        call = self.call
        backend = call.backend
        if backend.accepts_language and (
            self.model.needs_explicit_language() or not chunk.is_language_detected
        ):
            call = call.apply_default_language(chunk.language)
        if backend.can_convert_results:
            call = call.replace_input(backend.create_input(chunk.samples))
            return extract_text(self.model.run_call(call, self.route, chunk.samples))
        # An unknown host may not accept an array.
        with tempfile.TemporaryDirectory() as directory:
            path = f"{directory}/audio.wav"
            soundfile.write(path, chunk.samples, SAMPLE_RATE)
            return extract_text(call.replace_input(path).call_model(self.model.load_model()))


def _is_loader(model: Any) -> bool:
    """Return whether `model` is a function that needs no argument and accepts no audio."""
    if hasattr(model, "transcribe") or not callable(model):
        return False
    try:
        signature = get_signature(model)
        signature.bind()
    except (TypeError, ValueError):
        return False
    return not any(
        parameter.kind == parameter.VAR_POSITIONAL or parameter.name in AUDIO_PARAMETER_NAMES
        for parameter in signature.parameters.values()
    )


def _select_router_options(call: HostCall, router: Router) -> dict[str, Any]:
    """Return the arguments of `router.transcribe` that correspond to the options of `call`."""
    host_options = call.options
    names = [name for name in PROMPT_OPTION_NAMES if name in call.kwargs or host_options.get(name)]
    if not router.list_ignored_options(DecodingOptions(beam_size=2)):
        # Only those in the call: the host's defaults, such as its five beams, do not apply.
        names += [name for name in SEARCH_OPTION_NAMES if name in call.kwargs]
    router_options: dict[str, Any] = {}
    for name in names:
        if isinstance(host_options[name], str | int | float):
            router_options[name] = host_options[name]
    router_options["language"] = call.language
    router_options["word_timestamps"] = call.backend.needs_word_timestamps(host_options)
    router_options["clip_timestamps"] = _flatten_clips(host_options.get("clip_timestamps"))
    return router_options


def _flatten_clips(clip_timestamps: Any) -> str | Sequence[float]:
    """Convert a list of dicts with "start" and "end", as a batched pipeline takes, to seconds."""
    if not clip_timestamps:
        return ()
    if not isinstance(clip_timestamps[0], Mapping):
        return clip_timestamps
    boundaries = []
    for clip in clip_timestamps:
        boundaries += [clip["start"], clip["end"]]
    return boundaries
