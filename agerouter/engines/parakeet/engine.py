"""The Parakeet engine: its weights, and the batches in which it decodes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agerouter.audio.samples import get_duration
from agerouter.engines.base import DecodingPlan, Engine
from agerouter.engines.export import ModelExport
from agerouter.engines.parakeet.alignment import WordBuilder
from agerouter.engines.parakeet.beam import BEAM_SIZE
from agerouter.engines.parakeet.decoder import ParakeetDecoder
from agerouter.engines.parakeet.hotwords import build_hotword_trie
from agerouter.engines.parakeet.network import ParakeetNetwork
from agerouter.engines.parakeet.search import search_greedily
from agerouter.engines.parakeet.spec import SPEC
from agerouter.engines.parakeet.vocabulary import SubwordVocabulary, is_in_script
from agerouter.engines.parakeet.weights import ParakeetCheckpoint
from agerouter.engines.training import TrainingLoss
from agerouter.errors import BundleError
from agerouter.runtime.backend import BatchLimits
from agerouter.runtime.lora import Adapter
from agerouter.runtime.scheduler import BatchConfig, get_scheduler
from agerouter.runtime.weights import WeightStore
from agerouter.types.decoding import DecodingOptions
from agerouter.types.hypothesis import AudioChunk, Hypothesis
from agerouter.types.span import Samples

BATCH_LIMITS = BatchLimits(cpu_seconds=80, gpu_seconds=2000)
MIN_CHUNK_COST = 1.0  # seconds, which a shorter chunk counts as in a batch
MAX_STOCK_SECONDS = 120  # the memory of attention grows with the square of a clip's length
# Added to the logits of final marks under an adapter, which leaves them nearly tied with the blank.
MARK_BOOST = 1.5
CACHED_TRIE_COUNT = 4

type TrieKey = tuple[str | None, str | None, str]  # hotwords, prompt and language


class ParakeetEngine(Engine):
    """Runs a Parakeet TDT model that transformers saved.

    Attributes:
        dims: The model's sizes.
        vocabulary: Its subwords.
    """

    capabilities = SPEC.capabilities
    feature_layers = (5, 6)  # on dev, these generalize best to children of another corpus

    def __init__(self, source: str, device: str = "auto") -> None:
        super().__init__(source, device)
        self._checkpoint = ParakeetCheckpoint(source)
        self.dims = self._checkpoint.dims
        self.fingerprint = self._checkpoint.fingerprint
        self.vocabulary = SubwordVocabulary(self._checkpoint.tokenizer, self.dims.blank_id)
        self.weights = self.load_weights(self.dtype)
        self._word_builder = WordBuilder(self.vocabulary)
        self._max_batch_seconds = self.backend.get_max_batch_seconds(BATCH_LIMITS)
        self._get_biases = functools.cache(self._build_biases)
        build_trie = functools.partial(build_hotword_trie, self.vocabulary, self.device)
        self._get_hotword_trie = functools.lru_cache(CACHED_TRIE_COUNT)(build_trie)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"search": f"greedy then {BEAM_SIZE} beams for uncertain English"}

    def load_weights(self, dtype: torch.dtype) -> WeightStore:
        state = self._checkpoint.load_state(dtype)
        weights = WeightStore(state, self.dims.fusion, self.backend, dtype)
        ParakeetNetwork(self.dims, weights).precompute_tensors()
        return weights

    def get_trainable_weights(self) -> WeightStore:
        """Return the weights for training. Without bfloat16, int8 is faster than float32."""
        if self.backend.float_dtype == torch.float32:
            return self.weights.enable_gradients()
        return super().get_trainable_weights()

    def get_network(self, adapter: Adapter | None = None) -> ParakeetNetwork:
        """Return the network with `adapter` applied."""
        return ParakeetNetwork(self.dims, self.get_adapted_weights(adapter))

    def plan_decoding(
        self, chunk: AudioChunk, adapter: Adapter | None, options: DecodingOptions
    ) -> DecodingPlan:
        trie_key = None
        if options.hotwords or options.initial_prompt:
            trie_key = (options.hotwords, options.initial_prompt, chunk.language)
        config = BatchConfig(self._decode_packs, (adapter, trie_key), self._max_batch_seconds)
        return config, max(MIN_CHUNK_COST, get_duration(chunk.samples))

    def compute_layer_states(self, clips: Sequence[Samples], layer_count: int) -> list[Tensor]:
        return self.get_network().compute_layer_states(clips, layer_count)

    def transcribe_stock(self, samples: Samples, language: str | None) -> str:
        """Transcribe `samples` in equal parts of at most MAX_STOCK_SECONDS; ignore `language`."""
        clips = np.array_split(samples, math.ceil(get_duration(samples) / MAX_STOCK_SECONDS))
        config = BatchConfig(self._decode_stock, (), self._max_batch_seconds)
        tasks = ((config, clip, get_duration(clip)) for clip in clips)
        return " ".join(filter(None, get_scheduler(self.device).submit(tasks)))

    def create_loss(self) -> TrainingLoss:
        from agerouter.engines.parakeet.loss import TransducerLoss

        return TransducerLoss(self.dims, self.vocabulary, self.weights.shapes)

    @classmethod
    def prepare_export(
        cls, source: str, adapter: Adapter | None, export_format: str
    ) -> ModelExport:
        if export_format not in cls.capabilities.export_formats:
            raise BundleError(
                f"{export_format} has no Parakeet; "
                "use --format transformers, or --bundle base for a Whisper"
            )
        checkpoint = ParakeetCheckpoint(source)
        write_model = functools.partial(checkpoint.export_model, adapter)
        return ModelExport(checkpoint.fingerprint, write_model)

    def _decode_stock(self, clips: list[Samples]) -> list[str]:
        network = self.get_network()
        biases = torch.zeros(len(clips), self.dims.blank_id + 1, device=self.device)
        texts = []
        for result in search_greedily(network, network.encode_clips(clips), biases, None):
            token_ids = [token.id for token in result.tokens]
            texts.append(self.vocabulary.tokenizer.decode(token_ids).strip())
        return texts

    def _decode_packs(
        self, packs: list[AudioChunk], adapter: Adapter | None, trie_key: TrieKey | None
    ) -> list[Hypothesis]:
        decoder = ParakeetDecoder(
            self.get_network(adapter),
            self._word_builder,
            functools.partial(self._get_biases, mark_boost=MARK_BOOST if adapter else 0.0),
            self._get_hotword_trie(*trie_key) if trie_key else None,
        )
        return decoder.decode_packs(packs)

    def _build_biases(self, script: str, mark_boost: float) -> Tensor:
        """Return the logit bias of each token, which restricts the search to `script`."""
        is_allowed = [is_in_script(subword, script) for subword in self.vocabulary.subwords]
        is_allowed.append(True)  # the blank
        biases = torch.where(torch.tensor(is_allowed), 0.0, -torch.inf)
        biases[self._word_builder.final_mark_ids] = mark_boost
        return biases.to(self.device)
