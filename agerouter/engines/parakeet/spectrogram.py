"""Parakeet's normalized log-mel spectrogram."""

import functools

import numpy as np
import torch
from torch import Tensor

from agerouter.types.span import SAMPLE_RATE, Samples

HOP_SAMPLES = 160
WINDOW_SAMPLES = 400
FFT_SAMPLES = 512
PREEMPHASIS = 0.97
LOG_OFFSET = 2**-24  # keeps the logarithm finite
NORMALIZATION_EPSILON = 1e-5


def compute_log_mel(samples: Samples, mel_count: int, device: torch.device) -> Tensor:
    """Return the spectrogram, shaped (frames, mel_count), with each band normalized over time."""
    min_sample_count = 2 * HOP_SAMPLES  # a standard deviation needs two frames
    samples = np.pad(samples, (0, max(0, min_sample_count - len(samples))))
    emphasized = np.concatenate([samples[:1], samples[1:] - PREEMPHASIS * samples[:-1]])
    spectra = torch.stft(
        torch.tensor(emphasized, dtype=torch.float32, device=device),
        FFT_SAMPLES,
        HOP_SAMPLES,
        WINDOW_SAMPLES,
        _build_hann_window(device),
        pad_mode="constant",
        return_complex=True,
    )
    frame_count = len(samples) // HOP_SAMPLES
    power = (spectra.real.square() + spectra.imag.square())[:, :frame_count]
    mel = (power.T @ _build_mel_filters(mel_count, device)).add_(LOG_OFFSET).log_()
    deviation, mean = torch.std_mean(mel, dim=0)
    return (mel - mean) / (deviation + NORMALIZATION_EPSILON)


@functools.cache
def _build_hann_window(device: torch.device) -> Tensor:
    return torch.hann_window(WINDOW_SAMPLES, periodic=False, device=device)


@functools.cache
def _build_mel_filters(mel_count: int, device: torch.device) -> Tensor:
    """Return triangles of equal area on Slaney's mel scale, which is linear to 1 kHz (mel 15)."""
    log_step = np.log(6.4) / 27
    nyquist_mel = 15 + np.log(SAMPLE_RATE / 2000) / log_step
    mels = np.linspace(0, nyquist_mel, mel_count + 2)
    corner_hertz = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(log_step * (mels - 15)))
    bin_hertz = np.fft.rfftfreq(FFT_SAMPLES, 1 / SAMPLE_RATE)
    filters = []
    for corners in np.lib.stride_tricks.sliding_window_view(corner_hertz, 3):
        peak = 2 / (corners[2] - corners[0])
        filters.append(np.interp(bin_hertz, corners, (0, peak, 0)))
    return torch.tensor(np.array(filters).T, dtype=torch.float32, device=device)
