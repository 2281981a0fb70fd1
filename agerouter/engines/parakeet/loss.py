"""Parakeet's training loss, that of a token-and-duration transducer (Xu et al., 2023)."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from agerouter.audio.samples import get_duration
from agerouter.engines.parakeet.network import ParakeetNetwork
from agerouter.engines.parakeet.packing import encode_packed_mels
from agerouter.engines.parakeet.vocabulary import SubwordVocabulary
from agerouter.engines.parakeet.weights import ParakeetDimensions
from agerouter.engines.training import AugmentedExample, ExamplePack, mask_spectrum
from agerouter.runtime.lora import LayerShapes
from agerouter.runtime.weights import WeightStore

# Adapting the encoder's first layers gains nothing on dev, and harms children of other corpora.
FROZEN_LAYER_FRACTION = 0.25
MAX_REPLAY_SECONDS = 6.0  # the joint network's cost grows with the square of a clip's duration
MAX_MARGIN_SECONDS = 0.5
MICROBATCH_SECONDS = 30.0  # of audio in one forward pass, which bounds the memory
MAX_JOINT_ROWS = 4000  # pairs of a frame and a token whose logits are in memory at once
TYPICAL_TOKENS_PER_STEP = 120  # a constant divisor gives every token the same weight
LOG_ZERO = -1e30  # negative infinity would make the gradients NaN
# The indices in a lattice's last dimension. The durations' log probabilities come last.
BLANK_INDEX = 0
TOKEN_INDEX = 1
FIRST_DURATION_INDEX = 2

type AugmentedPack = list[AugmentedExample]


@dataclass(frozen=True)
class TransducerLoss:
    """Parakeet's `TrainingLoss`."""

    dims: ParakeetDimensions
    vocabulary: SubwordVocabulary
    layer_shapes: LayerShapes
    examples_per_step = 8
    pack_sizes = (1, 1, 1, 1, 2, 4, 5)  # a clip is also decoded alone

    def get_adapter_shapes(self) -> LayerShapes:
        """Return only upper layers of the encoder, so that no corpus's wording is learned."""
        layer_names = self.dims.encoder_layer_names
        frozen_count = int(FROZEN_LAYER_FRACTION * len(layer_names))
        prefixes = tuple(f"{name}." for name in layer_names[frozen_count:])
        return {
            name: shape
            for name, shape in self.layer_shapes.items()
            if name.startswith(prefixes) and "relative" not in name
        }

    def compute_losses(
        self, weights: WeightStore, packs: Sequence[ExamplePack], rng: np.random.Generator
    ) -> Iterator[Tensor]:
        """Augment `packs`, and yield the loss of each microbatch of them."""
        network = ParakeetNetwork(self.dims, weights)
        augmented_packs = [
            pack.augment(rng, MAX_REPLAY_SECONDS, MAX_MARGIN_SECONDS) for pack in packs
        ]
        for microbatch in _split_into_microbatches(augmented_packs):
            pack_mels = [
                [network.compute_mel(example.samples) for example in pack] for pack in microbatch
            ]
            for mel in itertools.chain(*pack_mels):
                mask_spectrum(mel.T, rng)
            texts = [example.text for example in itertools.chain(*microbatch)]
            targets = list(map(self.vocabulary.encode_text, texts))
            losses = compute_transducer_loss(network, pack_mels, targets)
            yield losses.sum() / TYPICAL_TOKENS_PER_STEP


def _split_into_microbatches(packs: Sequence[AugmentedPack]) -> list[list[AugmentedPack]]:
    """Divide `packs` into microbatches of MICROBATCH_SECONDS, cutting only a longer pack."""
    parts = []
    for pack in packs:
        parts += _split_by_duration(pack, lambda example: get_duration(example.samples))
    return _split_by_duration(parts, lambda part: sum(get_duration(item.samples) for item in part))


def _split_by_duration[Item](
    items: Sequence[Item], get_seconds: Callable[[Item], float]
) -> list[list[Item]]:
    runs: list[list[Item]] = []
    for item in items:
        if runs and sum(map(get_seconds, [*runs[-1], item])) <= MICROBATCH_SECONDS:
            runs[-1].append(item)
        else:
            runs.append([item])
    return runs


def compute_transducer_loss(
    network: ParakeetNetwork, pack_mels: Sequence[Sequence[Tensor]], targets: Sequence[list[int]]
) -> Tensor:
    """Return the negative log probability of each clip's tokens, summed over all alignments.

    The clips of a pack are encoded together, as in decoding. Each has a lattice on its own frames,
    so that the joint network's cost is linear in their number.

    Args:
        network: The model.
        pack_mels: The spectrogram of each clip of each pack.
        targets: The token ids of each clip, in that order.
    """
    # A last, unused token gives each target as many entries as its lattice has columns.
    token_rows = [torch.tensor([*target, 0]) for target in targets]
    padded_tokens = pad_sequence(token_rows, batch_first=True).to(network.weights.device)
    predictions = _predict_all_positions(network, padded_tokens)
    lattices = []
    encoded_clips = encode_packed_mels(network, pack_mels, [None] * len(pack_mels))
    for row, (encoded, _) in enumerate(encoded_clips):
        position_count = len(targets[row]) + 1
        lattices.append(
            _compute_lattice(
                network,
                encoded,
                predictions[row, :position_count],
                padded_tokens[row, :position_count],
            )
        )
    return -_sum_alignments(lattices, network.dims.durations)


@torch.no_grad()
def _predict_all_positions(network: ParakeetNetwork, tokens: Tensor) -> Tensor:
    """Return the prediction before each of `tokens`, shaped (clips, positions, width)."""
    prediction, lstm_state = network.start_prediction(len(tokens))
    predictions = [prediction]
    for column in tokens.T[:-1]:
        prediction, lstm_state = network.predict_next(column, lstm_state)
        predictions.append(prediction)
    return torch.stack(predictions, dim=1)


def _compute_lattice(
    network: ParakeetNetwork, encoded: Tensor, predictions: Tensor, tokens: Tensor
) -> Tensor:
    """Return the log probabilities of the blank, the next token and each duration.

    The shape is (frames, positions, 2 + durations).
    """

    def compute_rows(frames: Tensor) -> Tensor:
        logits, duration_logits = network.compute_joint_logits(frames[:, None], predictions[None])
        blanks = torch.full_like(tokens, network.dims.blank_id)
        arc_token_ids = torch.stack([blanks, tokens], dim=-1).expand(len(frames), -1, -1)
        token_scores = logits.log_softmax(dim=-1).gather(2, arc_token_ids)
        return torch.cat([token_scores, duration_logits.log_softmax(dim=-1)], dim=-1)

    frame_blocks = encoded.split(max(1, MAX_JOINT_ROWS // len(tokens)))
    if len(frame_blocks) == 1:
        return compute_rows(encoded)
    row_blocks = [
        checkpoint(compute_rows, frames, use_reentrant=False, preserve_rng_state=False)
        for frames in frame_blocks
    ]
    return torch.cat(row_blocks)


def _skew_lattices(lattices: Sequence[Tensor]) -> Tensor:
    """Pad and stack `lattices`, with the cell (frame, position) at (frame + position, position)."""
    diagonal_count = max(sum(lattice.shape[:2]) for lattice in lattices)
    position_count = max(lattice.shape[1] for lattice in lattices)
    shape = (len(lattices), diagonal_count, position_count, lattices[0].shape[2])
    skewed = lattices[0].new_full(shape, LOG_ZERO, dtype=torch.float32)
    for row, lattice in enumerate(lattices):
        frames = torch.arange(lattice.shape[0], device=lattice.device)
        positions = torch.arange(lattice.shape[1], device=lattice.device)
        skewed[row, frames[:, None] + positions, positions] = lattice
    return skewed


def _sum_alignments(lattices: Sequence[Tensor], durations: Sequence[int]) -> Tensor:
    """Return the log probability of all paths through each lattice, by the forward algorithm.

    A cell depends only on earlier diagonals, so each diagonal is computed at once.
    """
    skewed = _skew_lattices(lattices)
    clip_count, diagonal_count, position_count, _ = skewed.shape
    blank_arcs = skewed[..., BLANK_INDEX, None] + skewed[..., FIRST_DURATION_INDEX:]
    token_arcs = skewed[..., TOKEN_INDEX, None] + skewed[..., FIRST_DURATION_INDEX:]
    # For each diagonal: the scores of all arcs that end on it, and those of the blank arcs only.
    incoming_scores = [
        [skewed.new_full((clip_count, position_count), LOG_ZERO)]
        for _ in range(diagonal_count + max(durations) + 1)
    ]
    incoming_scores[0][0][:, 0] = 0.0
    incoming_blank_scores = [list(scores) for scores in incoming_scores]
    diagonal_arcs = zip(blank_arcs.unbind(1), token_arcs.unbind(1), strict=True)
    for diagonal, (blank_arc, token_arc) in enumerate(diagonal_arcs):
        forward_scores = torch.stack(incoming_scores[diagonal]).logsumexp(dim=0)[..., None]
        # A token advances one position, and so one diagonal more than its duration.
        token_scores = pad((forward_scores + token_arc)[:, :-1], (0, 0, 1, 0), value=LOG_ZERO)
        blank_scores = forward_scores + blank_arc
        for duration, blank_score, token_score in zip(
            durations, blank_scores.unbind(-1), token_scores.unbind(-1), strict=True
        ):
            incoming_scores[diagonal + duration + 1].append(token_score)
            if duration > 0:  # a blank takes at least one frame
                incoming_scores[diagonal + duration].append(blank_score)
                incoming_blank_scores[diagonal + duration].append(blank_score)
    log_probabilities = []
    for row, lattice in enumerate(lattices):
        last_position = lattice.shape[1] - 1
        final_scores = torch.stack(incoming_blank_scores[len(lattice) + last_position])
        log_probabilities.append(final_scores[:, row, last_position].logsumexp(dim=0))
    return torch.stack(log_probabilities)
