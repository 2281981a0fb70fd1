"""The loss that trains an adapter to reproduce in a short window the base model's full window.

The base model's outputs are the targets, so no transcript is needed and no corpus's style is
learned.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from agerouter.audio.augment import simulate_channel
from agerouter.audio.samples import limit_peak
from agerouter.engines.training import DistillationTarget
from agerouter.engines.whisper.loss import pad_token_rows, select_block_layers
from agerouter.engines.whisper.network import WhisperNetwork, count_encoder_positions
from agerouter.engines.whisper.search import SearchConfig, search_windows
from agerouter.engines.whisper.tokens import build_prompt
from agerouter.engines.whisper.windows import (
    FULL_WINDOW_SECONDS,
    MAX_SHORT_SECONDS,
    get_short_window_seconds,
)
from agerouter.runtime.lora import LayerShapes
from agerouter.runtime.scheduler import get_scheduler
from agerouter.runtime.weights import WeightStore
from agerouter.types.span import SAMPLE_RATE, Samples

TYPICAL_TOKENS_PER_CLIP = 15  # a constant divisor gives every token the same weight
MAX_TEACHER_TOKEN_COUNT = 80  # a longer text is a repetition loop
CHANNEL_SIMULATION_PROBABILITY = 0.25  # that a clip gets another room and codec
FRAGMENT_PROBABILITY = 0.1  # that a clip is cut to one or two words
FRAGMENT_DURATION_RANGE = (0.8, 2.5)  # seconds


@dataclass(frozen=True)
class ShortWindowDistiller:
    """Whisper's `Distiller`.

    A target has the keys "samples" and "tokens", and "encoded" and "decoded" for the final states
    of the teacher's encoder and decoder.

    Attributes:
        teacher: The base model.
    """

    teacher: WhisperNetwork
    examples_per_step = 8

    def get_adapter_shapes(self) -> LayerShapes:
        """Return the linear layers of the encoder's and the decoder's transformer blocks."""
        return select_block_layers(self.teacher.weights.shapes)

    def create_target(
        self, samples: Samples, language: str, rng: np.random.Generator
    ) -> DistillationTarget:
        """Cut `samples` to fit a short window, augment them, and run the teacher on them."""
        clip = _augment_clip(samples, rng)
        scheduler = get_scheduler(self.teacher.weights.device)
        return scheduler.run(lambda: self._run_teacher(clip, language))

    def compute_losses(
        self, weights: WeightStore, targets: Sequence[DistillationTarget]
    ) -> Iterator[Tensor]:
        """Yield the loss of `targets` for each window length."""
        student = WhisperNetwork(self.teacher.dims, weights)
        sorted_targets = sorted(targets, key=_get_window_seconds)
        for window_seconds, batch in itertools.groupby(sorted_targets, _get_window_seconds):
            yield _compute_batch_loss(student, list(batch), window_seconds) / self.examples_per_step

    def _run_teacher(self, samples: Samples, language: str) -> DistillationTarget:
        teacher = self.teacher
        prompt = build_prompt(teacher.dims, language, use_timestamps=False)
        [encoded] = teacher.encode_clips([samples], [FULL_WINDOW_SECONDS])
        config = SearchConfig(use_timestamps=False)
        [result] = search_windows(teacher, [encoded], [prompt], [MAX_TEACHER_TOKEN_COUNT], config)
        tokens = torch.tensor(prompt + result.tokens if result.has_ended else prompt)
        decoded = teacher.run_teacher_forced(tokens[None].to(teacher.weights.device), encoded[None])
        return {
            "samples": torch.tensor(samples).half(),
            "tokens": tokens,
            "encoded": encoded[: count_encoder_positions(samples)].cpu().half(),
            "decoded": decoded[0].cpu().half(),
        }


def _augment_clip(samples: Samples, rng: np.random.Generator) -> Samples:
    max_seconds = MAX_SHORT_SECONDS
    if rng.random() <= FRAGMENT_PROBABILITY:
        max_seconds = rng.uniform(*FRAGMENT_DURATION_RANGE)
    sample_count = min(len(samples), int(max_seconds * SAMPLE_RATE))
    start = (len(samples) - sample_count) // 2
    samples = samples[start : start + sample_count]
    if rng.random() < CHANNEL_SIMULATION_PROBABILITY:
        return limit_peak(simulate_channel(samples, rng))
    return samples


def _get_window_seconds(target: DistillationTarget) -> int:
    return get_short_window_seconds(len(target["samples"]) / SAMPLE_RATE)


def _compute_batch_loss(
    student: WhisperNetwork, targets: Sequence[DistillationTarget], window_seconds: int
) -> Tensor:
    """Return the KL divergence of the tokens plus the mean squared error of the encoder states."""
    device = student.weights.device
    mels = [
        student.compute_mel(target["samples"].float().numpy(), window_seconds) for target in targets
    ]
    encoded = student.encode_mels(torch.stack(mels))
    tokens = pad_token_rows([target["tokens"].tolist() for target in targets])
    states = student.run_teacher_forced(tokens.to(device), encoded)
    unpadded_states = [states[row, : len(target["tokens"])] for row, target in enumerate(targets)]
    student_logits = student.compute_logits(torch.cat(unpadded_states))
    teacher_states = torch.cat([target["decoded"] for target in targets]).to(device)
    teacher_logprobs = student.compute_logits(teacher_states).log_softmax(dim=-1)
    log_ratios = teacher_logprobs - student_logits.log_softmax(dim=-1)
    divergence = (teacher_logprobs.exp() * log_ratios).sum() / TYPICAL_TOKENS_PER_CLIP
    encoder_errors = []
    for row, target in enumerate(targets):
        teacher_encoded = target["encoded"].to(device).float()
        student_encoded = encoded[row, : len(teacher_encoded)].float()
        encoder_errors.append(mse_loss(student_encoded, teacher_encoded))
    return divergence + sum(encoder_errors)
