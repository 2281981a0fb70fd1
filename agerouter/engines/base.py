"""The interface of an engine, and the recogniser that runs one route's adapter on an engine."""

from __future__ import annotations

import abc
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from agerouter.audio.samples import get_duration
from agerouter.engines.export import ModelExport
from agerouter.engines.training import Distiller, TrainingLoss
from agerouter.errors import BundleError, LanguageError, ModelError, NoDataError
from agerouter.runtime.backend import BatchLimits, select_backend
from agerouter.runtime.lora import Adapter
from agerouter.runtime.scheduler import BatchConfig, get_scheduler
from agerouter.runtime.weights import WeightStore
from agerouter.types.capabilities import EngineCapabilities
from agerouter.types.chunking import ChunkingConfig
from agerouter.types.decoding import DEFAULT_DECODING, DecodingOptions
from agerouter.types.hypothesis import AudioChunk, Hypothesis
from agerouter.types.lora import LONG_CHUNK_SECONDS, LoraConfig
from agerouter.types.span import Samples, Span

CACHE_VERSION = 4  # part of a hypothesis's key: increment it with any change to decoding
FEATURE_BATCH_LIMITS = BatchLimits(cpu_seconds=20, gpu_seconds=400)
# Shorter than the batch timeout of decoding, which cannot start before the features are known.
FEATURE_BATCH_TIMEOUT_SECONDS = 0.3
DEFAULT_REFERENCE_BUNDLE = "turbo"

type DecodingPlan = tuple[BatchConfig, float]  # a chunk's batch configuration, and its cost
# Maps a clip's layer states and the clip to a vector. Only clips with equal reducers share a batch.
type StateReducer = Callable[[torch.Tensor, Samples], torch.Tensor]


@dataclass(frozen=True)
class LayerMeans:
    """The `StateReducer` that concatenates the time means of the layers from `first_layer`."""

    first_layer: int

    def __call__(self, states: torch.Tensor, clip: Samples) -> torch.Tensor:
        return states[:, self.first_layer - 1 :].mean(dim=0).flatten()


class Engine(abc.ABC):
    """One model in memory, on which any number of adapters run. Threads may share it.

    A subclass sets `capabilities`, `feature_layers`, `fingerprint` and `weights`, and implements
    the abstract methods. The other features are optional, and raise an error by default.

    Attributes:
        source: The model's Hub id or path.
        backend: The backend that it runs on.
        dtype: The dtype of its linear layers' weights.
        capabilities: What this model can do.
        feature_layers: The first and last encoder layer, from 1, that a new classifier reads.
        fingerprint: Identifies the weights that adapters build on, in any file format.
        weights: The weights, without an adapter.
    """

    capabilities: EngineCapabilities
    feature_layers: tuple[int, int]
    fingerprint: str
    weights: WeightStore

    def __init__(self, source: str, device: str = "auto") -> None:
        self.source = source
        self.backend = select_backend(device)
        self.dtype = self.backend.inference_dtype
        self._device_name = device
        self._adapted_weights = weakref.WeakKeyDictionary[Adapter, WeightStore]()
        self._adapter_lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the source, from which each worker process loads the model once."""
        return _load_worker_engine, (type(self), self.source, self._device_name)

    @property
    def device(self) -> torch.device:
        """The device that the model runs on."""
        return self.backend.device

    @property
    def settings(self) -> dict[str, Any]:
        """All properties of the engine that a transcript or a feature vector depends on."""
        return {
            "method": CACHE_VERSION,
            "weights": self.fingerprint,
            "device": self.backend.name,
            "precision": self.backend.describe_precision(self.dtype),
        }

    @abc.abstractmethod
    def load_weights(self, dtype: torch.dtype) -> WeightStore:
        """Read the model's weights onto the backend, with linear layers in `dtype`."""

    @abc.abstractmethod
    def plan_decoding(
        self, chunk: AudioChunk, adapter: Adapter | None, options: DecodingOptions
    ) -> DecodingPlan:
        """Return how the scheduler decodes `chunk`.

        The batch configuration's function maps a list of chunks to their hypotheses. With
        `options.word_timestamps`, these include the time of each word.
        """

    @abc.abstractmethod
    def compute_layer_states(
        self, clips: Sequence[Samples], layer_count: int
    ) -> list[torch.Tensor]:
        """Return each clip's outputs of the first encoder layers, as (frames, layers, width)."""

    @abc.abstractmethod
    def transcribe_stock(self, samples: Samples, language: str | None) -> str:
        """Transcribe `samples` as the model's own library does, with none of our processing."""

    def create_recognizer(
        self,
        adapter: Adapter | None = None,
        lora_config: LoraConfig | None = None,
        use_fast_path: bool = False,
    ) -> LocalRecognizer:
        """Create the recogniser of a route.

        Args:
            adapter: The route's adapter, or None for the base model.
            lora_config: The adapter's settings, of which `long_strength` is applied.
            use_fast_path: Whether `adapter` also decodes on the fast path, if the engine has one.
        """
        long_adapter = None
        if adapter and lora_config and lora_config.long_strength < 1:
            long_adapter = adapter.scale_weights(lora_config.long_strength)
        return LocalRecognizer(self, adapter, long_adapter=long_adapter)

    def get_adapted_weights(self, adapter: Adapter | None) -> WeightStore:
        """Return the weights with `adapter` applied, which are cached as long as it exists."""
        if adapter is None:
            return self.weights
        with self._adapter_lock:
            if adapter not in self._adapted_weights:
                self._adapted_weights[adapter] = self.weights.apply_adapter(adapter)
            return self._adapted_weights[adapter]

    def get_trainable_weights(self) -> WeightStore:
        """Return weights through which gradients pass, by default in floating point."""
        if self.dtype == torch.int8:
            return self.load_weights(self.backend.float_dtype)
        return self.weights

    def extract_features(
        self, clips: Sequence[Samples], layers: tuple[int, int]
    ) -> Iterator[NDArray[np.float32]]:
        """Queue the computation of a feature vector for each clip.

        Args:
            clips: Clips of a few seconds of speech.
            layers: The first and the last encoder layer, from 1.

        Returns:
            An iterator over each clip's concatenated time means of these layers.
        """
        first_layer, last_layer = layers
        return self.reduce_layer_states(clips, last_layer, LayerMeans(first_layer))

    def reduce_layer_states(
        self, clips: Sequence[Samples], layer_count: int, reducer: StateReducer
    ) -> Iterator[NDArray[np.float32]]:
        """Queue the first `layer_count` encoder layers on each clip, followed by `reducer`."""
        max_batch_seconds = self.backend.get_max_batch_seconds(FEATURE_BATCH_LIMITS)
        config = BatchConfig(
            self._compute_reduced_states,
            (layer_count, reducer),
            max_batch_seconds,
            FEATURE_BATCH_TIMEOUT_SECONDS,
        )
        tasks = ((config, clip, get_duration(clip)) for clip in clips)
        return get_scheduler(self.device).submit(tasks)

    def require_language(self, language: str) -> None:
        """Raise LanguageError unless the model transcribes the language with this code."""
        languages = self.capabilities.languages
        if language in languages:
            return
        problem = "has only English" if languages == ("en",) else f"has no language {language!r}"
        raise LanguageError(
            f"{self.source} {problem}; give another language, or use a model that has it"
        )

    def contains_speech(self, samples: Samples) -> bool:
        """Return whether the model finds speech in `samples`, in which the VAD found none."""
        full_span = Span(0.0, get_duration(samples))
        chunk = AudioChunk(samples, self.capabilities.languages[0], sound_spans=[full_span])
        [hypothesis] = LocalRecognizer(self).transcribe_chunks([chunk], DEFAULT_DECODING)
        return bool(hypothesis.text)

    def detect_languages(self, samples: Samples, *, quickly: bool = False) -> dict[str, float]:
        """Return the probability of each language, by code.

        Args:
            samples: Speech, of which the first `capabilities.chunking.max_seconds` are used.
            quickly: Whether to use a cheaper and less accurate method, if the engine has one.

        Raises:
            LanguageError: `capabilities.detects_languages` is False.
        """
        raise LanguageError(f"{self.source} cannot detect languages; give the language")

    def create_loss(self) -> TrainingLoss:
        """Return the loss for fine-tuning an adapter, or raise ModelError if there is none."""
        raise ModelError(f"{self.source} cannot be fine-tuned; choose another --base-model")

    def create_distiller(self) -> Distiller:
        """Return the loss for training the fast path, or raise NoDataError if there is none."""
        raise NoDataError("only Whisper needs a general route, for its short windows")

    def create_distilled_recognizer(self, adapter: Adapter) -> LocalRecognizer:
        """Create a recogniser that applies `adapter` only on the fast path.

        Without a fast path, that is the base model.
        """
        return LocalRecognizer(self)

    def get_teacher_bundle(self, language: str | None) -> str | None:
        """Return a shipped bundle that labels `language` much better and fast enough, if any."""
        return None

    def get_reference_bundle(self, language: str | None) -> str:
        """Return a bundle whose transcripts of a few minutes of `language` can test this model."""
        return DEFAULT_REFERENCE_BUNDLE

    def import_adapter(self, source: str, base_model_name: str) -> Adapter:
        """Convert a LoRA adapter that PEFT saved.

        Args:
            source: The adapter's Hub id or directory.
            base_model_name: The name under which the bundle refers to this model.

        Raises:
            BundleError: The engine imports no adapters.
            ModelError: The adapter is unreadable, is no plain LoRA, or is for another model.
        """
        raise BundleError(f"{source}: PEFT adapters attach only to Whisper; use --bundle base")

    @classmethod
    def prepare_export(
        cls, source: str, adapter: Adapter | None, export_format: str
    ) -> ModelExport:
        """Read a model for export, without loading it onto a backend.

        Args:
            source: The model's Hub id or path.
            adapter: An adapter to merge into the weights.
            export_format: One of EXPORT_FORMATS.

        Raises:
            BundleError: The engine cannot be exported in `export_format`.
            ModelError: The model cannot be read.
        """
        raise BundleError(f"{source} cannot be exported; use --bundle base for a Whisper")

    def _compute_reduced_states(
        self, clips: list[Samples], layer_count: int, reducer: StateReducer
    ) -> list[NDArray[np.float32]]:
        clip_states = self.compute_layer_states(clips, layer_count)
        vectors = [reducer(states, clip) for states, clip in zip(clip_states, clips, strict=True)]
        # Copied, as a small long-lived tensor keeps the large blocks around it from being reused.
        values = torch.cat(vectors).float().cpu().numpy().copy()
        return np.split(values, np.cumsum([len(vector) for vector in vectors[:-1]], dtype=int))


@functools.lru_cache(maxsize=1)
def _load_worker_engine(engine_class: type[Engine], source: str, device: str) -> Engine:
    return engine_class(source, device)


@dataclass(frozen=True)
class LocalRecognizer:
    """A `Recognizer` that runs an engine in this process, with the adapter of one route.

    Attributes:
        engine: The model.
        adapter: The route's adapter, or None for the base model.
        long_adapter: Replaces `adapter` for a chunk longer than LONG_CHUNK_SECONDS.
        checkpoint: The commit or digest of a fine-tuned model, which may differ in any weight.
    """

    engine: Engine
    adapter: Adapter | None = None
    _: KW_ONLY
    long_adapter: Adapter | None = None
    checkpoint: str | None = None

    @property
    def chunking_config(self) -> ChunkingConfig:
        """How long audio has to be divided for the engine."""
        return self.engine.capabilities.chunking

    @property
    def uses_fast_path(self) -> bool:
        """Whether it decodes short chunks on the engine's fast path."""
        return False

    def disable_fast_path(self) -> LocalRecognizer:
        """Return a recogniser with the same adapters that does not use the fast path."""
        return LocalRecognizer(
            self.engine, self.adapter, long_adapter=self.long_adapter, checkpoint=self.checkpoint
        )

    def transcribe_chunks(
        self, chunks: Sequence[AudioChunk], options: DecodingOptions = DEFAULT_DECODING
    ) -> Iterator[Hypothesis]:
        """Queue all `chunks`, and return an iterator that waits for their hypotheses in order.

        Raises:
            LanguageError: The model lacks the language of a chunk.
        """
        tasks = []
        for chunk in chunks:
            self.engine.require_language(chunk.language)
            config, cost = self._plan_decoding(chunk, options)
            tasks.append((config, chunk, cost))
        return get_scheduler(self.engine.device).submit(tasks)

    def get_cache_key(self, chunk: AudioChunk) -> object:
        """Return the engine's settings, and the digests of the weights that may decode `chunk`."""
        adapters = (self._get_adapter(chunk), self._get_fast_path_adapter(chunk, DEFAULT_DECODING))
        digests = [adapter.digest if adapter else None for adapter in adapters]
        return self.engine.settings, self.checkpoint, digests

    def _plan_decoding(self, chunk: AudioChunk, options: DecodingOptions) -> DecodingPlan:
        return self.engine.plan_decoding(chunk, self._get_adapter(chunk), options)

    def _get_adapter(self, chunk: AudioChunk) -> Adapter | None:
        if self.long_adapter and get_duration(chunk.samples) > LONG_CHUNK_SECONDS:
            return self.long_adapter
        return self.adapter

    def _get_fast_path_adapter(self, chunk: AudioChunk, options: DecodingOptions) -> Adapter | None:
        """Return the adapter with which `chunk` takes the fast path, or None if it does not."""
        return None
