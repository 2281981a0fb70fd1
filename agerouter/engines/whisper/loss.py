"""Whisper's training loss, on windows of every length that it decodes.

An adapter that is trained only on short windows fails at 30 s, and one that is trained only on
single clips drops words from long recordings. So every step has short windows and one full window,
which holds one clip or many, with timestamps and sometimes with previous text.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from whisper.audio import FRAMES_PER_SECOND, TOKENS_PER_SECOND
from whisper.model import ModelDimensions
from whisper.tokenizer import Tokenizer

from agerouter.audio.augment import generate_noise
from agerouter.audio.samples import get_duration
from agerouter.engines.training import ExamplePack, TrainingExample, mask_spectrum
from agerouter.engines.whisper.network import WhisperNetwork
from agerouter.engines.whisper.tokens import MAX_TOKEN_COUNT, encode_text, get_whisper_tokenizer
from agerouter.engines.whisper.windows import (
    FULL_WINDOW_SECONDS,
    MAX_SHORT_SECONDS,
    get_short_window_seconds,
)
from agerouter.runtime.lora import LayerShapes
from agerouter.runtime.weights import WeightStore
from agerouter.types.span import SAMPLE_RATE, Samples

SHORT_WINDOWS_PER_STEP = 8
SHORT_MAX_REPLAY_SECONDS = MAX_SHORT_SECONDS - 4  # augmentation lengthens a clip
SHORT_MAX_MARGIN_SECONDS = 0.8
SHORT_TIMESTAMP_PROBABILITY = 0.3

CLIPS_PER_FULL_WINDOW = 7  # about as many as fill it
FULL_MAX_REPLAY_SECONDS = FULL_WINDOW_SECONDS / 2
FULL_MAX_MARGIN_SECONDS = 0.7
SINGLE_CLIP_PROBABILITY = 0.2  # that the full window holds only one clip
PREVIOUS_TEXT_PROBABILITY = 0.2
MAX_PREVIOUS_CLIP_COUNT = 5

NOISE_WINDOW_PROBABILITY = 0.15  # for each step
NOISE_WINDOW_SECONDS = 4
NOISE_DURATION_RANGE = (0.3, 3.5)  # seconds
NOISE_LOG_GAIN_RANGE = (-4, -1.5)  # in base 10

TIMESTAMP_RESOLUTION_SECONDS = 0.2  # the edges of speech are not known more precisely
SEGMENT_OVERHEAD_TOKENS = 3  # two timestamps and the end-of-text token
WAVEFORM_PADDING_PROBABILITY = 0.25  # that a batch is padded with silence, as in transformers
TOKEN_PADDING_MULTIPLE = 16  # CPU kernels are compiled for each shape
TYPICAL_TOKENS_PER_STEP = 150  # a constant divisor gives every token the same weight


class TrainingWindow(NamedTuple):
    """One input window with its tokens.

    Attributes:
        samples: The audio.
        window_seconds: The length of the window.
        prompt: The tokens that are not scored. They include the language, so that language
            detection is not retrained.
        target_tokens: The tokens that are scored.
    """

    samples: Samples
    window_seconds: int
    prompt: list[int]
    target_tokens: list[int]


@dataclass(frozen=True)
class WhisperLoss:
    """Whisper's `TrainingLoss`."""

    dims: ModelDimensions
    layer_shapes: LayerShapes
    examples_per_step = SHORT_WINDOWS_PER_STEP + CLIPS_PER_FULL_WINDOW
    pack_sizes = (1,)

    def get_adapter_shapes(self) -> LayerShapes:
        """Return the linear layers of the encoder's and the decoder's transformer blocks."""
        return select_block_layers(self.layer_shapes)

    def compute_losses(
        self, weights: WeightStore, packs: Sequence[ExamplePack], rng: np.random.Generator
    ) -> Iterator[Tensor]:
        """Build a step's windows from `packs`, and yield the loss for each window length."""
        network = WhisperNetwork(self.dims, weights)
        examples = [example for pack in packs for example in pack.examples]
        windows = self.build_windows(examples, rng)
        windows.sort(key=lambda window: window.window_seconds)
        for _, batch in itertools.groupby(windows, key=lambda window: window.window_seconds):
            yield compute_batch_loss(network, list(batch), rng) / TYPICAL_TOKENS_PER_STEP

    def build_windows(
        self, examples: Sequence[TrainingExample], rng: np.random.Generator
    ) -> list[TrainingWindow]:
        """Return short windows of the first `examples`, and a full window of the last ones."""
        tokenizers = [get_whisper_tokenizer(self.dims, example.language) for example in examples]
        windows = [
            _build_short_window(example, tokenizer, rng)
            for example, tokenizer in zip(
                examples[:SHORT_WINDOWS_PER_STEP], tokenizers, strict=False
            )
        ]
        last_tokenizer = tokenizers[-1]
        same_language_examples = [
            example
            for example, tokenizer in zip(examples, tokenizers, strict=True)
            if tokenizer is last_tokenizer
        ]
        clip_count = 1 if rng.random() < SINGLE_CLIP_PROBABILITY else CLIPS_PER_FULL_WINDOW
        previous_examples = []
        if rng.random() < PREVIOUS_TEXT_PROBABILITY:
            previous_count = rng.integers(1, MAX_PREVIOUS_CLIP_COUNT + 1)
            previous_examples = same_language_examples[:previous_count]
        joined_examples = same_language_examples[-clip_count:]
        windows.append(_build_full_window(joined_examples, previous_examples, last_tokenizer, rng))
        if rng.random() < NOISE_WINDOW_PROBABILITY:
            windows.append(_build_noise_window(last_tokenizer, rng))
        return windows


def select_block_layers(shapes: LayerShapes) -> LayerShapes:
    """Return those of `shapes` that are inside a transformer block."""
    return {name: shape for name, shape in shapes.items() if ".blocks." in name}


def compute_batch_loss(
    network: WhisperNetwork, windows: Sequence[TrainingWindow], rng: np.random.Generator
) -> Tensor:
    """Return the cross-entropy, summed over the target tokens of `windows` of equal length."""
    device = network.weights.device
    pad_waveform = rng.random() < WAVEFORM_PADDING_PROBABILITY
    mels = torch.stack(
        [
            network.compute_mel(window.samples, window.window_seconds, pad_waveform=pad_waveform)
            for window in windows
        ]
    )
    for mel, window in zip(mels, windows, strict=True):
        frame_count = int(get_duration(window.samples) * FRAMES_PER_SECOND)
        mask_spectrum(mel[:, :frame_count], rng)
    inputs = pad_token_rows([[*window.prompt, *window.target_tokens[:-1]] for window in windows])
    states = network.run_teacher_forced(inputs.to(device), network.encode_mels(mels))
    target_states = [
        row[len(window.prompt) - 1 :][: len(window.target_tokens)]
        for row, window in zip(states, windows, strict=True)
    ]
    targets = torch.tensor([token for window in windows for token in window.target_tokens])
    logits = network.compute_logits(torch.cat(target_states))
    return cross_entropy(logits, targets.to(device), reduction="sum")


def pad_token_rows(rows: Sequence[Sequence[int]]) -> Tensor:
    """Stack `rows`, padded with zeros to a multiple of TOKEN_PADDING_MULTIPLE."""
    max_length = max(map(len, rows))
    padded_length = max_length + -max_length % TOKEN_PADDING_MULTIPLE
    return torch.tensor([list(row) + [0] * (padded_length - len(row)) for row in rows])


def _build_short_window(
    example: TrainingExample, tokenizer: Tokenizer, rng: np.random.Generator
) -> TrainingWindow:
    samples, text, speech = example.augment(rng, SHORT_MAX_REPLAY_SECONDS, SHORT_MAX_MARGIN_SECONDS)
    prompt = list(tokenizer.sot_sequence)
    tokens = _encode_segment_text(tokenizer, text)
    if rng.random() < SHORT_TIMESTAMP_PROBABILITY:
        tokens = [
            _encode_timestamp(tokenizer, 0),
            *tokens,
            _encode_timestamp(tokenizer, speech.end),
        ]
    else:
        prompt.append(tokenizer.no_timestamps)
    window_seconds = get_short_window_seconds(get_duration(samples))
    return TrainingWindow(samples, window_seconds, prompt, [*tokens, tokenizer.eot])


def _build_full_window(
    examples: Sequence[TrainingExample],
    previous_examples: Sequence[TrainingExample],
    tokenizer: Tokenizer,
    rng: np.random.Generator,
) -> TrainingWindow:
    """Concatenate those `examples` that fit, with the text of `previous_examples` as the prompt."""
    audio = np.zeros(0, np.float32)
    tokens: list[int] = []
    for example in examples:
        samples, text, speech = example.augment(
            rng, FULL_MAX_REPLAY_SECONDS, FULL_MAX_MARGIN_SECONDS
        )
        offset = get_duration(audio)
        text_tokens = _encode_segment_text(tokenizer, text)
        exceeds_window = offset + get_duration(samples) > FULL_WINDOW_SECONDS
        token_count = len(tokens) + len(text_tokens) + SEGMENT_OVERHEAD_TOKENS
        if tokens and (exceeds_window or token_count > MAX_TOKEN_COUNT):
            continue
        audio = np.concatenate([audio, samples])
        start_token = _encode_timestamp(tokenizer, offset + speech.start if tokens else 0)
        end_token = _encode_timestamp(tokenizer, offset + speech.end)
        tokens += [start_token, *text_tokens, end_token]
    prompt = []
    if previous_examples:
        previous_text = " ".join(example.text for example in previous_examples)
        previous_tokens = _encode_segment_text(tokenizer, previous_text)
        prompt = [tokenizer.sot_prev, *previous_tokens[-MAX_TOKEN_COUNT // 2 :]]
    prompt += tokenizer.sot_sequence
    return TrainingWindow(audio, FULL_WINDOW_SECONDS, prompt, [*tokens, tokenizer.eot])


def _build_noise_window(tokenizer: Tokenizer, rng: np.random.Generator) -> TrainingWindow:
    """Build a window without text, so that a pause is not filled with the corpus's sentences."""
    sample_count = int(rng.uniform(*NOISE_DURATION_RANGE) * SAMPLE_RATE)
    noise = generate_noise(sample_count, rng)
    gain = 10 ** rng.uniform(*NOISE_LOG_GAIN_RANGE)
    tokens = [_encode_timestamp(tokenizer, 0), tokenizer.eot]
    return TrainingWindow(noise * gain, NOISE_WINDOW_SECONDS, list(tokenizer.sot_sequence), tokens)


def _encode_segment_text(tokenizer: Tokenizer, text: str) -> list[int]:
    return encode_text(tokenizer, text)[: MAX_TOKEN_COUNT - SEGMENT_OVERHEAD_TOKENS]


def _encode_timestamp(tokenizer: Tokenizer, time: float) -> int:
    step_count = round(min(time, FULL_WINDOW_SECONDS) / TIMESTAMP_RESOLUTION_SECONDS)
    rounded_time = step_count * TIMESTAMP_RESOLUTION_SECONDS
    return tokenizer.timestamp_begin + round(rounded_time * TOKENS_PER_SECOND)
