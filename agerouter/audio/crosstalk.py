"""Muting of the frames in which a channel contains only crosstalk from another channel."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import binary_dilation, binary_opening, maximum_filter1d, uniform_filter1d

from agerouter.types.span import Samples

LEVEL_FRAME_SAMPLES = 512  # 32 ms
SMOOTHING_FRAMES = 5
MIN_POWER = 1e-12
PEAK_PERCENTILE = 99
ACTIVE_RANGE_DB = 25.0  # Within this range below its peak level, a channel's speaker is active.
MIN_FRAME_COUNT = 15  # Detection needs this many frames of the other channel's speech.
MIN_CORRELATION = 0.6  # The levels of independent voices correlate far less than this.
LEVEL_TOLERANCE_DB = 0.5  # Of two channels whose levels are this close, the first keeps the speech.
MAX_MARGIN_DB = 10.0  # A frame this far above the expected crosstalk contains direct speech.
ECHO_FRAMES = 11  # Crosstalk may be delayed or reverberate over this many frames.
DIRECT_SPEECH_MARGIN_FRAMES = 6  # This many frames are kept on each side of direct speech.

type FrameLevels = NDArray[np.float64]  # in dB, shaped (frames, channels) or (frames,)


def measure_levels(blocks: Iterable[Samples]) -> FrameLevels:
    """Measure the smoothed level of each frame and channel of a recording.

    Args:
        blocks: Consecutive blocks, shaped (samples, channels). The channel count may change.

    Returns:
        The levels in dB, shaped (frames, channels), for the greatest channel count.
    """
    channel_count = 1
    remainder = np.zeros((0, channel_count), np.float32)
    block_powers = [remainder]
    for block in blocks:
        channel_count = max(block.shape[1], channel_count)
        samples = _concatenate_blocks([remainder, block], channel_count)
        complete_length = len(samples) // LEVEL_FRAME_SAMPLES * LEVEL_FRAME_SAMPLES
        frames = samples[:complete_length].reshape(-1, LEVEL_FRAME_SAMPLES, channel_count)
        block_powers.append(frames.var(axis=1))
        remainder = samples[complete_length:]
    powers = _concatenate_blocks(block_powers, channel_count).astype(np.float64)
    smoothed_powers = uniform_filter1d(powers, SMOOTHING_FRAMES, axis=0)
    return 10 * np.log10(np.maximum(smoothed_powers, MIN_POWER))


def _concatenate_blocks(blocks: Iterable[Samples], channel_count: int) -> Samples:
    """Concatenate `blocks` in time, after padding each one with zeros to `channel_count`."""
    padded_blocks = [
        np.pad(block, ((0, 0), (0, channel_count - block.shape[1]))) for block in blocks
    ]
    return np.concatenate(padded_blocks)


def mute_crosstalk(samples: Samples, levels: FrameLevels, channel: int) -> None:
    """Zero, in place, the frames of one channel that contain only crosstalk.

    Args:
        samples: The channel's samples.
        levels: The result of `measure_levels` for all the channels.
        channel: The channel's index in `levels`.
    """
    frame_count, channel_count = levels.shape
    if not frame_count:
        return
    for other_channel in range(channel_count):
        if other_channel == channel:
            continue
        is_crosstalk = _find_crosstalk(
            levels[:, channel], levels[:, other_channel], other_has_priority=other_channel < channel
        )
        frames = samples[: frame_count * LEVEL_FRAME_SAMPLES].reshape(-1, LEVEL_FRAME_SAMPLES)
        frames[is_crosstalk] = 0


def _find_crosstalk(
    levels: FrameLevels, other_levels: FrameLevels, *, other_has_priority: bool
) -> NDArray[np.bool_]:
    """Return the frames in which the channel of `levels` only repeats that of `other_levels`."""
    no_crosstalk = np.zeros(len(levels), bool)
    differences = levels - other_levels
    is_other_active = other_levels > np.percentile(other_levels, PEAK_PERCENTILE) - ACTIVE_RANGE_DB
    max_difference = LEVEL_TOLERANCE_DB if other_has_priority else -LEVEL_TOLERANCE_DB
    is_quieter = is_other_active & (differences < max_difference)
    if is_quieter.sum() < MIN_FRAME_COUNT:
        return no_crosstalk
    gain_db = float(np.median(differences[is_quieter]))
    is_candidate = is_quieter & (differences < gain_db + MAX_MARGIN_DB)
    if _compute_correlation(levels[is_candidate], other_levels[is_candidate]) < MIN_CORRELATION:
        return no_crosstalk

    margin_db = float(np.clip(-gain_db, 2 * LEVEL_TOLERANCE_DB, MAX_MARGIN_DB))
    expected_levels = maximum_filter1d(other_levels, ECHO_FRAMES) + gain_db
    is_direct = binary_opening(levels > expected_levels + margin_db, np.ones(2, bool))
    is_direct &= levels > np.percentile(levels, PEAK_PERCENTILE) - 2 * ACTIVE_RANGE_DB
    is_near_direct = binary_dilation(is_direct, iterations=DIRECT_SPEECH_MARGIN_FRAMES)
    is_near_other = binary_dilation(is_other_active, iterations=ECHO_FRAMES)
    return is_near_other & ~is_near_direct


def _compute_correlation(first_levels: FrameLevels, second_levels: FrameLevels) -> float:
    if not first_levels.std() or not second_levels.std():
        return 0.0
    return float(np.corrcoef(first_levels, second_levels)[0, 1])
