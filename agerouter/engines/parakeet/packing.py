"""Encode the clips of a pack as one sequence, in which they attend to each other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from agerouter.engines.parakeet.network import (
    FRAME_SECONDS,
    SUBSAMPLING_FACTOR,
    AttentionCache,
    EncoderInput,
    ParakeetNetwork,
    count_encoder_frames,
)
from agerouter.types.span import Samples

# Encoder frames of silence before each clip but the first. The model emits a first word early, so
# without them it may end the previous clip with that word.
LEAD_FRAMES = 3
SILENCE_QUANTILE = 0.05  # the share of a clip's spectrogram whose mean serves as its silence


class EncodedClip(NamedTuple):
    """The encoder's `frames` for a clip, which start `lead_seconds` before it."""

    frames: Tensor
    lead_seconds: float = 0.0


def encode_packs(
    network: ParakeetNetwork,
    packs: Sequence[Sequence[Samples]],
    caches: Sequence[AttentionCache | None],
) -> list[EncodedClip]:
    """Return the frames of every clip of `packs`, in order.

    Each clip's spectrogram is normalized separately, as their levels and microphones may differ.

    Args:
        network: The model.
        packs: The clips of each pack.
        caches: For each pack, the cache of the speech before it, which is updated; or None.
    """
    pack_mels = [list(map(network.compute_mel, clips)) for clips in packs]
    return encode_packed_mels(network, pack_mels, caches)


def encode_packed_mels(
    network: ParakeetNetwork,
    pack_mels: Sequence[Sequence[Tensor]],
    caches: Sequence[AttentionCache | None],
) -> list[EncodedClip]:
    """Return the result of `encode_packs`, given the spectrograms of each pack's clips."""
    padded_packs = list(map(_pad_mels, pack_mels))
    inputs = list(map(EncoderInput, map(torch.cat, padded_packs), caches))
    encoded_clips = []
    for mels, frames in zip(padded_packs, network.encode_spectrograms(inputs), strict=True):
        first_frames, *other_frames = frames.split(list(map(count_encoder_frames, mels)))
        encoded_clips.append(EncodedClip(first_frames))
        encoded_clips += [EncodedClip(rows, LEAD_FRAMES * FRAME_SECONDS) for rows in other_frames]
    return encoded_clips


def _pad_mels(mels: Sequence[Tensor]) -> list[Tensor]:
    """Add the leading silence, and fill the last encoder frame of each of `mels` but the last."""
    if len(mels) == 1:
        return list(mels)
    padded_mels = []
    for index, mel in enumerate(mels):
        quiet_count = max(1, int(SILENCE_QUANTILE * len(mel)))
        quiet_indices = mel.mean(dim=1).argsort()[:quiet_count]
        silence = mel[quiet_indices].mean(dim=0, keepdim=True)
        leading_count = LEAD_FRAMES * SUBSAMPLING_FACTOR if index > 0 else 0
        trailing_count = -len(mel) % SUBSAMPLING_FACTOR if index < len(mels) - 1 else 0
        parts = [silence.expand(leading_count, -1), mel, silence.expand(trailing_count, -1)]
        padded_mels.append(torch.cat(parts))
    return padded_mels
