"""The spectrum and the pitch of each frame of speech, which need no model."""

import functools
import math

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from agerouter.types.span import SAMPLE_RATE, Samples

FRAME_SECONDS = 0.08
WINDOWS_PER_FRAME = 4
HOP_SAMPLES = round(FRAME_SECONDS * SAMPLE_RATE / WINDOWS_PER_FRAME)
WINDOW_SAMPLES = 640
FFT_SAMPLES = 1024  # leaves room for the longest pitch period, so the autocorrelation is linear
BAND_COUNT = 48
MIN_BAND_POWER = 1e-4  # about 45 dB below speech at the normalized loudness
PITCH_RANGE_HZ = (65, 500)
PITCH_BIN_COUNT = 20
OCTAVE_PENALTY = 0.06  # of the autocorrelation, as every multiple of the period is also a peak
VOICING_RANGE = (0.4, 0.7)  # the autocorrelation peaks between which a window becomes voiced
LEVEL_RANGE = (0.004, 0.016)  # the RMS between which a window becomes speech
ACOUSTIC_FEATURE_COUNT = 3 * BAND_COUNT + PITCH_BIN_COUNT + 2


def count_frames(samples: Samples) -> int:
    """Return the number of frames that cover `samples`, which is at least 1."""
    return max(1, math.ceil(len(samples) / (WINDOWS_PER_FRAME * HOP_SAMPLES)))


def compute_acoustic_features(samples: Samples) -> NDArray[np.float32]:
    """Return features whose mean over any frames describes the voice in them.

    The encoders normalize each clip's spectrum, and so lose much of this information.

    Args:
        samples: Speech with normalized loudness.

    Returns:
        A matrix of shape (frames, ACOUSTIC_FEATURE_COUNT): the spectral shapes of voiced and
        unvoiced windows, the square of the former, a histogram of the pitch, and the weights.
    """
    frame_count = count_frames(samples)
    window_count = frame_count * WINDOWS_PER_FRAME
    margin = (WINDOW_SAMPLES - HOP_SAMPLES) // 2
    padded_samples = np.pad(samples, (margin, window_count * HOP_SAMPLES - len(samples) + margin))
    windows = np.lib.stride_tricks.sliding_window_view(padded_samples, WINDOW_SAMPLES)
    windows = windows[::HOP_SAMPLES]
    power = np.abs(fft.rfft(windows * _build_window(), FFT_SAMPLES)) ** 2
    log_bands = np.log(power @ _build_mel_filters() + MIN_BAND_POWER)
    shapes = log_bands - log_bands.mean(axis=1, keepdims=True)
    pitch_histograms, voicing = _estimate_pitch(power)
    activity = np.interp(windows.std(axis=1), LEVEL_RANGE, (0, 1))
    voiced_weights = (activity * voicing)[:, None]
    unvoiced_weights = activity[:, None] - voiced_weights
    columns = [
        voiced_weights * shapes,
        unvoiced_weights * shapes,
        voiced_weights * shapes**2,
        voiced_weights * pitch_histograms,
        voiced_weights,
        unvoiced_weights,
    ]
    features = np.concatenate(columns, axis=1, dtype=np.float32)
    return features.reshape(frame_count, WINDOWS_PER_FRAME, -1).mean(axis=1)


def _estimate_pitch(power: NDArray[np.float32]) -> tuple[np.ndarray, np.ndarray]:
    """Return each window's soft one-hot pitch bin, and its voicing from 0 to 1."""
    min_pitch, max_pitch = PITCH_RANGE_HZ
    lags = np.arange(SAMPLE_RATE // max_pitch, SAMPLE_RATE // min_pitch)
    autocorrelation = fft.irfft(power)
    window_autocorrelation = fft.irfft(np.abs(fft.rfft(_build_window(), FFT_SAMPLES)) ** 2)
    periodicity = autocorrelation[:, lags] / (autocorrelation[:, :1] + 1e-12)
    periodicity *= window_autocorrelation[0] / window_autocorrelation[lags]
    best_indices = np.argmax(periodicity - OCTAVE_PENALTY * np.log2(lags), axis=1)
    voicing = np.interp(periodicity.max(axis=1), VOICING_RANGE, (0, 1))
    octaves = np.log2(SAMPLE_RATE / lags[best_indices] / min_pitch)
    positions = octaves / np.log2(max_pitch / min_pitch) * (PITCH_BIN_COUNT - 1)
    return np.exp(-0.5 * (positions[:, None] - np.arange(PITCH_BIN_COUNT)) ** 2), voicing


@functools.cache
def _build_window() -> NDArray[np.float32]:
    return np.hanning(WINDOW_SAMPLES).astype(np.float32)


@functools.cache
def _build_mel_filters() -> NDArray[np.float32]:
    """Return triangular filters on the mel scale, shaped (FFT bins, BAND_COUNT)."""
    bin_mels = np.log1p(fft.rfftfreq(FFT_SAMPLES, 1 / SAMPLE_RATE) / 700)
    positions = bin_mels / bin_mels[-1] * (BAND_COUNT + 1)
    distances = np.abs(positions[:, None] - np.arange(1, BAND_COUNT + 1))
    return np.maximum(0, 1 - distances).astype(np.float32)
