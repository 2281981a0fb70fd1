"""Detection of every sound above the background level, whether or not the VAD finds speech."""

import numpy as np
from numpy.typing import NDArray
from scipy.fft import rfft
from scipy.ndimage import binary_closing, binary_opening, percentile_filter, uniform_filter1d

from agerouter.audio.samples import get_duration
from agerouter.audio.vad import FRAMES_PER_BLOCK, VAD_FRAME_SAMPLES, SpeechMask, split_into_frames
from agerouter.parallel import check_preemption
from agerouter.types.span import SAMPLE_RATE, Samples, Span

BAND_EDGES_HZ = (250, 600, 1200, 2400, 4000, 7000)
SMOOTHING_FRAMES = 5
BACKGROUND_FRAME_COUNT = 187  # The background level is estimated over 6 s.
MIN_BACKGROUND_FRAMES = 47  # 1.5 s
BACKGROUND_PERCENTILE = 20
MIN_POWER_RATIO = 3.0  # Stationary noise does not reach 4.8 dB above the background.
# The floor is 60 dB below the loudest frame, because the background may be digital silence.
MIN_RELATIVE_POWER = 1e-6
MIN_SOUND_FRAMES = 7  # After smoothing, a shorter sound is a click.
MAX_GAP_FRAMES = 9


def find_sounds(samples: Samples) -> list[Span]:
    """Return the spans of `samples` that are neither silence nor stationary noise."""
    powers = measure_band_powers(samples)
    if not len(powers):
        return []
    min_power = MIN_RELATIVE_POWER * powers.max()
    powers = uniform_filter1d(powers, SMOOTHING_FRAMES, axis=0)
    if len(powers) < MIN_BACKGROUND_FRAMES:
        # One word may fill so short a recording, which leaves no background to estimate.
        thresholds = np.maximum(MIN_POWER_RATIO * powers.min(axis=0), min_power)
        return [Span(0.0, get_duration(samples))] if (powers > thresholds).any() else []
    is_active = np.zeros(len(powers), bool)
    for band_powers in powers.T:
        background = percentile_filter(band_powers, BACKGROUND_PERCENTILE, BACKGROUND_FRAME_COUNT)
        is_active |= band_powers > np.maximum(MIN_POWER_RATIO * background, min_power)
    is_active = binary_opening(is_active, np.ones(MIN_SOUND_FRAMES, bool))
    is_active |= binary_closing(is_active, np.ones(MAX_GAP_FRAMES, bool))
    return SpeechMask(is_active).regions


def measure_band_powers(samples: Samples) -> NDArray[np.float64]:
    """Return the power of `samples` in each band of BAND_EDGES_HZ, shaped (frames, bands)."""
    frames = split_into_frames(samples)
    edge_bins = [round(edge * VAD_FRAME_SAMPLES / SAMPLE_RATE) for edge in BAND_EDGES_HZ]
    hann_window = np.hanning(VAD_FRAME_SAMPLES).astype(np.float32)
    powers = np.zeros((len(frames), len(edge_bins) - 1))
    for start in range(0, len(frames), FRAMES_PER_BLOCK):
        end = start + FRAMES_PER_BLOCK
        power_spectra = np.abs(rfft(frames[start:end] * hann_window)) ** 2
        powers[start:end] = np.add.reduceat(power_spectra, edge_bins, axis=1)[:, :-1]
        check_preemption()
    return powers
