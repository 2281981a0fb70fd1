"""The input of a neural classifier: fixed-length windows of speech, and their spectral features."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor
from torch.nn.functional import pad

from agerouter.types.span import SAMPLE_RATE, Samples

FRAME_SAMPLES = 1024  # 64 ms, which is long enough to resolve the harmonics of a man's voice
FRAMES_PER_WINDOW = 94  # the same for every feature
MEL_BAND_COUNT = 64
MFCC_COUNT = 40
MIN_FREQUENCY_HZ = 50  # below it there is only hum
POWER_FLOOR = 1e-2  # of one bin: about 45 dB below white noise that is as loud as the window
MAX_WINDOW_COUNT = 16  # of one signal


@dataclass(frozen=True)
class SpectralFeature:
    """A transform from windows of audio to feature maps, and the size of its windows.

    Attributes:
        transform: Maps (windows, samples) to (windows, rows, FRAMES_PER_WINDOW).
        window_samples: The length of a window.
        hop_samples: The approximate distance between the starts of two windows.
    """

    transform: Callable[[Tensor], Tensor]
    window_samples: int = 3 * SAMPLE_RATE
    hop_samples: int = 3 * SAMPLE_RATE

    def __call__(self, windows: Tensor) -> Tensor:
        """Scale each of `windows` to unit variance, and return their feature maps."""
        return self.transform(windows / windows.std(dim=1, keepdim=True).clamp(min=1e-6))

    def compute_window_starts(self, sample_count: int) -> list[int]:
        """Return the offsets of evenly spaced windows that cover `sample_count` samples."""
        last_start = max(0, sample_count - self.window_samples)
        window_count = 1 + round(last_start / self.hop_samples)
        return np.linspace(0, last_start, window_count, dtype=int).tolist()


def extract_windows(speech: Samples, feature: SpectralFeature) -> Tensor:
    """Return at most MAX_WINDOW_COUNT windows for `feature`, spaced evenly over `speech`."""
    starts = feature.compute_window_starts(len(speech))
    indices = np.linspace(0, len(starts) - 1, min(len(starts), MAX_WINDOW_COUNT), dtype=int)
    return torch.stack([extract_window(speech, starts[index], feature) for index in indices])


def extract_window(speech: Samples, start: int, feature: SpectralFeature) -> Tensor:
    """Return the window for `feature` that begins at sample `start` of `speech`.

    Speech that is too short is repeated, because zero padding would reveal its duration.
    """
    samples = speech[start : start + feature.window_samples]
    return torch.from_numpy(np.resize(samples, feature.window_samples))


def compute_deltas(feature_maps: Tensor) -> Tensor:
    """Return the least-squares slope of each row of `feature_maps` over five frames."""
    padded = pad(feature_maps, (2, 2), mode="replicate")
    inner_difference = padded[..., 3:-1] - padded[..., 1:-3]
    outer_difference = padded[..., 4:] - padded[..., :-4]
    return (inner_difference + 2 * outer_difference) / 10


def _compute_power(windows: Tensor, frame_samples: int) -> Tensor:
    taper = torch.hamming_window(frame_samples, periodic=False, device=windows.device)
    spectra = torch.stft(
        windows, frame_samples, frame_samples // 2, window=taper, return_complex=True
    )
    return spectra.real.square() + spectra.imag.square()


def _convert_to_decibels(power: Tensor) -> Tensor:
    return 10 * (power + POWER_FLOOR).log10()


def _compute_spectrogram(windows: Tensor) -> Tensor:
    return _convert_to_decibels(_compute_power(windows, FRAME_SAMPLES // 2))


def _compute_mel(windows: Tensor) -> Tensor:
    return _build_mel_filters().to(windows.device) @ _compute_power(windows, FRAME_SAMPLES)


def _compute_log_mel(windows: Tensor) -> Tensor:
    return _convert_to_decibels(_compute_mel(windows))


def _compute_mfcc(windows: Tensor, delta_order: int = 0) -> Tensor:
    dct_matrix = dct(np.eye(MEL_BAND_COUNT), norm="ortho", axis=0)[:MFCC_COUNT]
    coefficients = [torch.tensor(dct_matrix).to(windows) @ _compute_log_mel(windows)]
    for _ in range(delta_order):
        coefficients.append(compute_deltas(coefficients[-1]))
    return torch.cat(coefficients, dim=1)


@functools.cache
def _build_mel_filters() -> Tensor:
    """Return triangular filters that are evenly spaced in 2595 log10(1 + f / 700)."""
    edges = np.geomspace(700 + MIN_FREQUENCY_HZ, 700 + SAMPLE_RATE / 2, MEL_BAND_COUNT + 2) - 700
    frequencies = np.fft.rfftfreq(FRAME_SAMPLES, 1 / SAMPLE_RATE)
    filters = [
        np.interp(frequencies, edges[band : band + 3], (0, 1, 0)) for band in range(MEL_BAND_COUNT)
    ]
    return torch.tensor(np.array(filters), dtype=torch.float32)


SPECTRAL_FEATURES = {
    "mel": SpectralFeature(_compute_mel),
    "log-mel": SpectralFeature(_compute_log_mel),
    "mfcc": SpectralFeature(_compute_mfcc),
    "mfcc-delta": SpectralFeature(functools.partial(_compute_mfcc, delta_order=1)),
    "mfcc-delta2": SpectralFeature(functools.partial(_compute_mfcc, delta_order=2)),
    "spectrogram": SpectralFeature(
        _compute_spectrogram, window_samples=3 * SAMPLE_RATE // 2, hop_samples=SAMPLE_RATE // 2
    ),
}
