"""Loading of arrays: sample types, layouts, rates and downmixing."""

import io

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from agerouter.audio import load_audio, load_channels
from agerouter.audio.samples import compute_rms
from agerouter.errors import AudioError


@pytest.mark.parametrize(
    "convert_samples",
    [
        lambda samples: samples.astype(np.float64),
        lambda samples: (samples * 2**15).astype(np.int16),
        lambda samples: (samples * 2**31).astype(np.int32),
        lambda samples: (samples * 2**15).astype(np.int16).tolist(),
        lambda samples: (samples * 128 + 128.5).astype(np.uint8),
        lambda samples: np.stack([samples, samples]),
        lambda samples: np.stack([samples, samples], axis=1),
        lambda samples: samples[:, None],
        torch.tensor,
    ],
)
def test_load_audio_any_dtype_and_layout_returns_same_samples(sample_audio, convert_samples):
    np.testing.assert_allclose(load_audio(convert_samples(sample_audio)), sample_audio, atol=0.005)


@given(st.integers(4000, 96000), st.floats(0.01, 40000))
def test_load_audio_any_rate_and_gain_keeps_pitch_and_duration(sample_rate, gain):
    tone = gain * np.sin(2 * np.pi * 440 * np.arange(sample_rate) / sample_rate)
    samples = load_audio(tone, sample_rate)
    assert len(samples) == pytest.approx(16000, abs=2)
    assert np.abs(np.fft.rfft(samples, 16000)).argmax() == 440
    assert np.abs(samples).max() <= 1


@given(st.lists(st.sampled_from([-1.0, 0.0, 1.0]), min_size=2, max_size=8).filter(any))
def test_load_audio_inverted_or_silent_channels_keeps_amplitude(sample_audio, channel_gains):
    mono = load_audio(np.outer(sample_audio, channel_gains))
    np.testing.assert_allclose(np.abs(mono), np.abs(sample_audio), atol=1e-5)


def test_load_audio_alternating_channels_keeps_both(sample_audio):
    silence = np.zeros_like(sample_audio)
    mono = load_audio(np.stack([np.r_[sample_audio, silence], np.r_[silence, sample_audio]]))
    for half in np.split(mono, 2):
        assert compute_rms(half) > 0.45 * compute_rms(sample_audio)


def test_load_audio_polarity_change_keeps_level(sample_audio):
    left_channel = np.r_[sample_audio, sample_audio]
    right_channel = np.r_[sample_audio, -sample_audio]
    mono = load_audio(np.stack([left_channel, right_channel]))
    for half in np.split(mono, 2):
        assert compute_rms(half) > 0.9 * compute_rms(sample_audio)


@pytest.mark.parametrize(
    ("array", "sample_rate", "expected_message"),
    [
        (np.zeros(0), 16000, "no samples"),
        (np.zeros((2, 2, 99)), 16000, "shape"),
        (np.zeros((80, 3000)), 16000, "shape"),
        (np.array([0, np.nan]), 16000, "NaN"),
        (np.zeros(99), 44.1, "in Hz"),
        (None, 16000, "give a path"),
    ],
)
def test_load_audio_invalid_array_raises_with_cause(array, sample_rate, expected_message):
    with pytest.raises(AudioError, match=expected_message):
        load_audio(array, sample_rate)


def test_load_channels_array_or_file_returns_each_channel(sample_audio):
    stereo = np.stack([sample_audio, sample_audio[::-1] / 2], axis=1)
    file = io.BytesIO()
    soundfile.write(file, stereo, 16000, "FLOAT", format="WAV")
    file.seek(0)
    for source in (stereo, stereo.T, file):
        np.testing.assert_array_equal(list(load_channels(source)), stereo.T)
