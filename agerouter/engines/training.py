"""The interface between the engines' losses and the training loop, and SpecAugment."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from agerouter.runtime.lora import LayerShapes
from agerouter.runtime.weights import WeightStore
from agerouter.types.span import Samples, Span

MASKING_PROBABILITY = 0.6  # for each spectrogram
FREQUENCY_MASK_COUNT = 2
MAX_FREQUENCY_MASK_FRACTION = 0.18  # of the mel bins
TIME_MASKS_PER_FRAME = 0.008
MAX_TIME_MASK_FRAMES = 10  # shorter than a syllable, or the model would learn to invent words

type DistillationTarget = dict[str, Tensor]  # can be stored as safetensors


class AugmentedExample(NamedTuple):
    """One random variant of a training example.

    Attributes:
        samples: The audio.
        text: Its transcript.
        speech: The span from the first word to the last.
    """

    samples: Samples
    text: str
    speech: Span


class TrainingExample(Protocol):
    """A transcribed clip, as a loss receives it."""

    @property
    def language(self) -> str | None:
        """The code of its language."""

    @property
    def text(self) -> str:
        """Its transcript."""

    def augment(
        self, rng: np.random.Generator, max_seconds: float, max_margin_seconds: float, /
    ) -> AugmentedExample:
        """Return a random variant of the clip.

        Args:
            rng: The source of all randomness.
            max_seconds: The approximate duration to which a replayed clip is cut.
            max_margin_seconds: The maximum audio that is kept on each side of the speech.
        """


class ExamplePack(Protocol):
    """Examples of one speaker, which an engine that takes context encodes together."""

    @property
    def examples(self) -> Sequence[TrainingExample]:
        """At least one example."""

    def augment(
        self, rng: np.random.Generator, max_seconds: float, max_margin_seconds: float, /
    ) -> list[AugmentedExample]:
        """Return `TrainingExample.augment` of each example, all with one voice and channel."""


class TrainingLoss(Protocol):
    """An engine's loss for fine-tuning an adapter on transcribed speech."""

    @property
    def examples_per_step(self) -> int:
        """The number of examples that `compute_losses` expects, in all packs together."""

    @property
    def pack_sizes(self) -> Sequence[int]:
        """The numbers of examples from which each pack's is drawn."""

    def get_adapter_shapes(self) -> LayerShapes:
        """Return the layers that an adapter may change."""

    def compute_losses(
        self, weights: WeightStore, packs: Sequence[ExamplePack], rng: np.random.Generator
    ) -> Iterator[Tensor]:
        """Yield the terms of one step's loss. Backpropagate each in turn, to bound the memory.

        Args:
            weights: The trainable weights, with the adapter applied.
            packs: The step's examples.
            rng: The step's source of randomness.
        """


class Distiller(Protocol):
    """An engine's loss for training its fast path to reproduce the base model's output."""

    @property
    def examples_per_step(self) -> int:
        """The number of targets that `compute_losses` expects."""

    def get_adapter_shapes(self) -> LayerShapes:
        """Return the layers that an adapter may change."""

    def create_target(
        self, samples: Samples, language: str, rng: np.random.Generator
    ) -> DistillationTarget:
        """Augment `samples` with `rng`, and return them with the base model's output."""

    def compute_losses(
        self, weights: WeightStore, targets: Sequence[DistillationTarget]
    ) -> Iterator[Tensor]:
        """Yield the terms of one step's loss on `targets`, for the adapted `weights`."""


def mask_spectrum(mel: Tensor, rng: np.random.Generator) -> None:
    """Apply SpecAugment in place to `mel`, which has the shape (bins, frames)."""
    if rng.random() >= MASKING_PROBABILITY:
        return
    bin_count, frame_count = mel.shape
    fill_value = mel.mean()
    max_mask_bins = int(bin_count * MAX_FREQUENCY_MASK_FRACTION)
    for _ in range(FREQUENCY_MASK_COUNT):
        first_bin = rng.integers(bin_count)
        mask_bins = rng.integers(max_mask_bins + 1)
        mel[first_bin : first_bin + mask_bins] = fill_value
    for _ in range(rng.poisson(TIME_MASKS_PER_FRAME * frame_count)):
        first_frame = rng.integers(frame_count)
        mask_frames = rng.integers(MAX_TIME_MASK_FRAMES + 1)
        mel[:, first_frame : first_frame + mask_frames] = fill_value
