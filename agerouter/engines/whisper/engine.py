"""The Whisper engine, and its recogniser that decodes short chunks in short windows."""

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from whisper.model import Whisper
from whisper.transcribe import transcribe

from agerouter.audio.samples import get_duration
from agerouter.engines.base import DecodingPlan, Engine, LocalRecognizer
from agerouter.engines.export import ModelExport
from agerouter.engines.training import Distiller, TrainingLoss
from agerouter.engines.whisper.decoder import WhisperDecoder
from agerouter.engines.whisper.export import export_model
from agerouter.engines.whisper.network import WhisperNetwork, build_weight_store
from agerouter.engines.whisper.peft import import_peft_adapter
from agerouter.engines.whisper.search import SearchConfig
from agerouter.engines.whisper.spec import SPEC
from agerouter.engines.whisper.tokens import get_whisper_tokenizer, is_multilingual
from agerouter.engines.whisper.weights import (
    compute_fingerprint,
    list_alignment_heads,
    load_whisper,
)
from agerouter.engines.whisper.windows import (
    FULL_WINDOW_SECONDS,
    fits_short_window,
    get_short_window_seconds,
)
from agerouter.runtime.backend import BatchLimits
from agerouter.runtime.lora import Adapter
from agerouter.runtime.scheduler import BatchConfig, get_scheduler
from agerouter.runtime.weights import WeightStore
from agerouter.types.capabilities import EngineCapabilities
from agerouter.types.decoding import SAMPLING_SEED, DecodingOptions
from agerouter.types.hypothesis import AudioChunk, Hypothesis
from agerouter.types.lora import LoraConfig
from agerouter.types.span import Samples

# The seconds of windows in a batch of whisper-base. The decoder's cache grows with them.
BATCH_LIMITS = BatchLimits(cpu_seconds=150, gpu_seconds=4000)
BASE_DECODER_SIZE = 6 * 512  # the layers of whisper-base's decoder, times their width
MAX_NO_SPEECH_PROBABILITY = 0.5
ENGLISH_TEACHER_BUNDLE = "parakeet"
MAX_STUDENT_WIDTH = 768  # whisper-small's; the teacher is much better than a model up to this size


class WhisperEngine(Engine):
    """Runs a Whisper model in Hugging Face's or OpenAI's format.

    Attributes:
        dims: The model's sizes.
    """

    feature_layers = (1, 4)  # later layers represent the words more than the voice

    def __init__(self, source: str, device: str = "auto") -> None:
        super().__init__(source, device)
        model = load_whisper(source)
        self.dims = model.dims
        self.fingerprint = compute_fingerprint(model)
        self.capabilities = _get_model_capabilities(model)
        self.weights = build_weight_store(model, self.backend, self.dtype)
        self._alignment_heads = list_alignment_heads(model)
        self._stock_lock = threading.Lock()  # openai-whisper installs cache hooks in the model

    def load_weights(self, dtype: torch.dtype) -> WeightStore:
        return build_weight_store(load_whisper(self.source), self.backend, dtype)

    def get_network(self, adapter: Adapter | None = None) -> WhisperNetwork:
        """Return the network with `adapter` applied."""
        return WhisperNetwork(self.dims, self.get_adapted_weights(adapter))

    def create_recognizer(
        self,
        adapter: Adapter | None = None,
        lora_config: LoraConfig | None = None,
        use_fast_path: bool = False,
    ) -> LocalRecognizer:
        recognizer = super().create_recognizer(adapter, lora_config)
        if not adapter or not use_fast_path:
            return recognizer
        return ShortWindowRecognizer(
            self, adapter, long_adapter=recognizer.long_adapter, short_adapter=adapter
        )

    def create_distilled_recognizer(self, adapter: Adapter) -> LocalRecognizer:
        return ShortWindowRecognizer(self, short_adapter=adapter)

    def plan_decoding(
        self, chunk: AudioChunk, adapter: Adapter | None, options: DecodingOptions
    ) -> DecodingPlan:
        max_batch_seconds = self._get_max_batch_seconds(options)
        config = BatchConfig(self._decode_full_windows, (adapter, options), max_batch_seconds)
        return config, FULL_WINDOW_SECONDS

    def plan_short_decoding(
        self,
        chunk: AudioChunk,
        short_adapter: Adapter,
        full_adapter: Adapter | None,
        options: DecodingOptions,
    ) -> DecodingPlan:
        """Plan to decode `chunk` in a short window, and with `full_adapter` if that fails."""
        arguments = (short_adapter, full_adapter, options)
        max_batch_seconds = self._get_max_batch_seconds(options)
        config = BatchConfig(self._decode_short_windows, arguments, max_batch_seconds)
        return config, get_short_window_seconds(get_duration(chunk.samples))

    def compute_layer_states(self, clips: Sequence[Samples], layer_count: int) -> list[Tensor]:
        return self.get_network().compute_layer_states(clips, layer_count)

    def contains_speech(self, samples: Samples) -> bool:
        logits = self._compute_first_token_logits(samples, FULL_WINDOW_SECONDS, pad_waveform=False)
        no_speech_probability = logits.softmax(dim=0)[get_whisper_tokenizer(self.dims).no_speech]
        return no_speech_probability.item() < MAX_NO_SPEECH_PROBABILITY

    def detect_languages(self, samples: Samples, *, quickly: bool = False) -> dict[str, float]:
        if not is_multilingual(self.dims):
            return {"en": 1.0}
        window_seconds = FULL_WINDOW_SECONDS
        if quickly:
            window_seconds = get_short_window_seconds(get_duration(samples))
        tokenizer = get_whisper_tokenizer(self.dims)
        logits = self._compute_first_token_logits(samples, window_seconds, pad_waveform=True)
        probabilities = logits[list(tokenizer.all_language_tokens)].softmax(dim=0).tolist()
        return dict(zip(tokenizer.all_language_codes, probabilities, strict=True))

    def transcribe_stock(self, samples: Samples, language: str | None) -> str:
        with self._stock_lock, self.backend.fork_rng():
            torch.manual_seed(SAMPLING_SEED)
            result = transcribe(
                self._stock_model, samples, language=language, fp16=self.backend.is_accelerator
            )
        return result["text"].strip()

    def create_loss(self) -> TrainingLoss:
        from agerouter.engines.whisper.loss import WhisperLoss

        return WhisperLoss(self.dims, self.weights.shapes)

    def create_distiller(self) -> Distiller:
        from agerouter.engines.whisper.distillation import ShortWindowDistiller

        return ShortWindowDistiller(self.get_network())

    def get_teacher_bundle(self, language: str | None) -> str | None:
        is_small = self.dims.n_audio_state <= MAX_STUDENT_WIDTH
        return ENGLISH_TEACHER_BUNDLE if is_small and language == "en" else None

    def get_reference_bundle(self, language: str | None) -> str:
        if language == "en":
            return ENGLISH_TEACHER_BUNDLE
        return super().get_reference_bundle(language)

    def import_adapter(self, source: str, base_model_name: str) -> Adapter:
        return import_peft_adapter(source, self.get_network(), self.fingerprint, base_model_name)

    @classmethod
    def prepare_export(
        cls, source: str, adapter: Adapter | None, export_format: str
    ) -> ModelExport:
        model = load_whisper(source)
        fingerprint = compute_fingerprint(model)
        if adapter:
            adapter.merge_into(model.state_dict())
        write_model = functools.partial(export_model, source, model, export_format)
        return ModelExport(fingerprint, write_model)

    @functools.cached_property
    def _stock_model(self) -> Whisper:
        return load_whisper(self.source).to(self.device)

    def _get_max_batch_seconds(self, options: DecodingOptions) -> float:
        relative_cache_size = self.dims.n_text_layer * self.dims.n_text_state / BASE_DECODER_SIZE
        config = SearchConfig.from_options(options, options.temperature, use_timestamps=True)
        max_seconds = self.backend.get_max_batch_seconds(BATCH_LIMITS)
        return max_seconds / relative_cache_size / max(1, config.width / 2)

    def _compute_first_token_logits(
        self, samples: Samples, window_seconds: int, *, pad_waveform: bool
    ) -> Tensor:
        """Return the logits after the start token, which is followed by a language or no-speech."""

        def compute_logits() -> Tensor:
            network = self.get_network()
            mel = network.compute_mel(samples, window_seconds, pad_waveform=pad_waveform)
            tokens = torch.tensor([[get_whisper_tokenizer(self.dims).sot]], device=self.device)
            states = network.run_teacher_forced(tokens, network.encode_mels(mel[None]))
            return network.compute_logits(states)[0, 0].cpu()

        return get_scheduler(self.device).run(compute_logits)

    def _decode_full_windows(
        self, chunks: list[AudioChunk], adapter: Adapter | None, options: DecodingOptions
    ) -> list[Hypothesis]:
        decoder = WhisperDecoder(self.get_network(adapter), self._alignment_heads, options)
        return decoder.decode_full_windows(chunks)

    def _decode_short_windows(
        self,
        chunks: list[AudioChunk],
        short_adapter: Adapter,
        full_adapter: Adapter | None,
        options: DecodingOptions,
    ) -> list[Hypothesis]:
        decoder = WhisperDecoder(self.get_network(short_adapter), self._alignment_heads, options)
        hypotheses = decoder.decode_short_windows(chunks)
        failed_chunks = [
            chunk
            for chunk, hypothesis in zip(chunks, hypotheses, strict=True)
            if hypothesis is None
        ]
        retries = iter(self._decode_full_windows(failed_chunks, full_adapter, options))
        return [next(retries) if hypothesis is None else hypothesis for hypothesis in hypotheses]


@dataclass(frozen=True, kw_only=True)
class ShortWindowRecognizer(LocalRecognizer):
    """A recogniser that decodes each chunk that fits a short window in one.

    Attributes:
        short_adapter: The adapter for short windows, in which the base model fails.
    """

    short_adapter: Adapter

    @property
    def uses_fast_path(self) -> bool:
        return True

    def _plan_decoding(self, chunk: AudioChunk, options: DecodingOptions) -> DecodingPlan:
        if self._get_fast_path_adapter(chunk, options) is None:
            return super()._plan_decoding(chunk, options)
        assert isinstance(self.engine, WhisperEngine)
        return self.engine.plan_short_decoding(chunk, self.short_adapter, self.adapter, options)

    def _get_fast_path_adapter(self, chunk: AudioChunk, options: DecodingOptions) -> Adapter | None:
        if chunk.previous_text or not fits_short_window(get_duration(chunk.samples), options):
            return None
        return self.short_adapter


def _get_model_capabilities(model: Whisper) -> EngineCapabilities:
    """Narrow the family's capabilities to the languages and tasks of `model`."""
    if not is_multilingual(model.dims):
        return replace(
            SPEC.capabilities, languages=("en",), training_languages=("en",), tasks=("transcribe",)
        )
    languages = tuple(get_whisper_tokenizer(model.dims).all_language_codes)
    return replace(SPEC.capabilities, languages=languages, training_languages=languages)
