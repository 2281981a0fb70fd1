"""Build Parakeet and Whisper with random weights of the real shapes, in our engines and a peer.

The weights are set so that both implementations emit the same number of tokens, which is about
that of real speech.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models

from agerouter.engines.base import LocalRecognizer
from agerouter.engines.parakeet.engine import ParakeetEngine
from agerouter.engines.parakeet.vocabulary import SPACE
from agerouter.engines.whisper.engine import WhisperEngine
from agerouter.engines.whisper.tokens import get_whisper_tokenizer
from agerouter.experiments.benchmarks.parakeet_peers import (
    load_transformers_search,
    map_in_batches,
)
from agerouter.runtime.backend import select_backend
from agerouter.runtime.lora import Adapter
from agerouter.types.hypothesis import AudioChunk
from agerouter.types.span import SAMPLE_RATE, Samples

# The settings in which each model differs from transformers' defaults.
PARAKEET_ENCODER_CONFIG: dict[str, Any] = {
    "num_mel_bins": 128,
    "attention_bias": False,
    "convolution_bias": False,
    "scale_input": False,
}
WHISPER_CONFIG: dict[str, Any] = {
    "d_model": 512,
    "encoder_layers": 6,
    "encoder_attention_heads": 8,
    "encoder_ffn_dim": 2048,
    "decoder_layers": 6,
    "decoder_attention_heads": 8,
    "decoder_ffn_dim": 2048,
}
FRAMES_PER_TOKEN = 3  # Parakeet has 12.5 frames per second, so it emits about 4 tokens per second
WHISPER_TOKEN_COUNT = 14  # per clip, as in a sentence of 4 s
FORCED_LOGIT = 30.0  # far above the logit of any token that is not forced
ADAPTER_RANK = 16  # of the adapter that Whisper's short windows need
TRANSFORMERS_BATCH_SIZES = (16, 128)

type TokenSearch = Callable[[Sequence[Samples]], list[list[int]]]
type NamedSearches = Iterator[tuple[str, TokenSearch]]


def create_parakeet_searches(directory: Path, device_name: str) -> NamedSearches:
    """Write a random Parakeet to `directory`, and load it in each implementation in turn.

    Yields:
        The implementation's name, and its function from clips to token ids on `device_name`.
    """
    full_stop_id = write_random_parakeet(directory)
    yield from _create_batched_searches(load_transformers_search(directory, device_name))
    recognizer = LocalRecognizer(ParakeetEngine(str(directory), device_name))
    yield "agerouter", _create_engine_search(recognizer, full_stop_id)


def write_random_parakeet(directory: Path) -> int:
    """Write a model whose joint network suppresses the blank and forces FRAMES_PER_TOKEN.

    Args:
        directory: Receives the weights, the configuration and the tokenizer.

    Returns:
        The token id of the full stop, which is the highest of the vocabulary. It is suppressed and
        must not be counted, because our engine appends it after the search.
    """
    from transformers import ParakeetForTDT, ParakeetTDTConfig

    config = ParakeetTDTConfig(encoder_config=dict(PARAKEET_ENCODER_CONFIG))
    model = ParakeetForTDT(config)
    full_stop_id = config.blank_token_id - 1
    bias = model.joint.head.bias.data
    bias[[config.blank_token_id, config.pad_token_id, full_stop_id]] = -FORCED_LOGIT
    bias[config.vocab_size + config.durations.index(FRAMES_PER_TOKEN)] = FORCED_LOGIT
    model.save_pretrained(directory)
    vocabulary = {f"{SPACE}w{token_id}": token_id for token_id in range(full_stop_id)}
    vocabulary["."] = full_stop_id
    Tokenizer(models.WordLevel(vocabulary, f"{SPACE}w0")).save(str(directory / "tokenizer.json"))
    return full_stop_id


def create_whisper_searches(directory: Path, device_name: str) -> NamedSearches:
    """Write a random whisper-base to `directory`, and load it in each implementation in turn.

    Yields:
        The implementation's name, and its function from clips to token ids on `device_name`.
    """
    import transformers
    from whisper.tokenizer import get_tokenizer

    tokenizer = get_tokenizer(True, language="en")
    prompt = tokenizer.sot_sequence_including_notimestamps
    backend = select_backend(device_name)
    model = _build_random_whisper(tokenizer)
    model.save_pretrained(directory)
    model = model.to(backend.device, backend.float_dtype)
    extractor = transformers.WhisperFeatureExtractor()

    def generate_tokens(clips: list[Samples]) -> list[list[int]]:
        inputs = extractor(
            clips, sampling_rate=SAMPLE_RATE, return_tensors="pt", device=device_name
        )
        # The generic loop avoids the overhead that Whisper's `generate` has for long recordings.
        output = transformers.GenerationMixin.generate(
            model,
            inputs.input_features.to(backend.device, model.dtype),
            max_new_tokens=2 * WHISPER_TOKEN_COUNT,
            decoder_input_ids=torch.tensor([prompt] * len(clips), device=backend.device),
        )
        return [_select_text_tokens(token_ids, tokenizer.eot) for token_ids in output.tolist()]

    yield from _create_batched_searches(generate_tokens)

    engine = WhisperEngine(str(directory), device_name)
    shapes = {name: shape for name, shape in engine.weights.shapes.items() if ".blocks." in name}
    adapter = Adapter.create_untrained(shapes, ADAPTER_RANK, 0, torch.device("cpu"))
    end_token_id = get_whisper_tokenizer(engine.dims).eot
    yield "agerouter, 30 s windows", _create_engine_search(LocalRecognizer(engine), end_token_id)
    short_search = _create_engine_search(engine.create_distilled_recognizer(adapter), end_token_id)
    yield "agerouter, short windows with an adapter", short_search


def _build_random_whisper(tokenizer: Any) -> Any:
    """Build a model that emits WHISPER_TOKEN_COUNT text tokens for any audio.

    Whisper has no output bias, so each position's embedding is aligned with its next token's.
    """
    import transformers

    config = transformers.WhisperConfig(
        **WHISPER_CONFIG,
        decoder_start_token_id=tokenizer.sot,
        begin_suppress_tokens=None,
        bos_token_id=tokenizer.eot,
        eos_token_id=tokenizer.eot,
        pad_token_id=tokenizer.eot,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    decoder = model.model.decoder
    embedding_std = FORCED_LOGIT / WHISPER_CONFIG["d_model"]
    token_embeddings = decoder.embed_tokens.weight.data.normal_(std=embedding_std)
    text_ids = torch.randint(1000, 20_000, (WHISPER_TOKEN_COUNT,)).tolist()  # above the symbols
    prompt = tokenizer.sot_sequence_including_notimestamps
    forced_ids = [*prompt[1:-1], tokenizer.timestamp_begin, *text_ids, tokenizer.eot]
    decoder.embed_positions.weight.data[: len(forced_ids)] = 1000 * token_embeddings[forced_ids]
    return model


def _create_batched_searches(
    generate_tokens: Callable[[list[Samples]], list[list[int]]],
) -> NamedSearches:
    for batch_size in TRANSFORMERS_BATCH_SIZES:
        search = functools.partial(map_in_batches, generate_tokens, batch_size=batch_size)
        yield f"transformers, batches of {batch_size}", search


def _create_engine_search(recognizer: LocalRecognizer, token_id_limit: int) -> TokenSearch:
    """Return a search with `recognizer` that keeps only the ids below `token_id_limit`."""

    def search_tokens(clips: Sequence[Samples]) -> list[list[int]]:
        chunks = [AudioChunk(samples, "en") for samples in clips]
        token_sequences = []
        for hypothesis in recognizer.transcribe_chunks(chunks):
            token_ids = [token for segment in hypothesis.segments for token in segment.tokens]
            token_sequences.append(_select_text_tokens(token_ids, token_id_limit))
        return token_sequences

    return search_tokens


def _select_text_tokens(token_ids: list[int], token_id_limit: int) -> list[int]:
    return [token_id for token_id in token_ids if token_id < token_id_limit]
