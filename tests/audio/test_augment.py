"""Augmentation of the voice, the channel and the codec."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from agerouter.audio.augment import (
    CODECS,
    apply_codec,
    shift_voice,
    simulate_channel,
    simulate_field_recording,
)
from agerouter.audio.samples import compute_rms
from agerouter.audio.vad import find_speech
from agerouter.training.classifier_augmentation import AUGMENTATIONS

VOWEL_PITCH_HZ = 125
VOWEL_FORMANT_HZ = 1500


def make_vowel():
    """Return one second of a pulse train through a single resonance."""
    pulses = np.zeros(16000)
    pulses[:: 16000 // VOWEL_PITCH_HZ] = 1
    resonator = signal.iirpeak(VOWEL_FORMANT_HZ, 3, 16000)
    return (signal.lfilter(*resonator, pulses) * 3).astype(np.float32)


def measure_pitch(samples):
    autocorrelation = signal.correlate(samples, samples)[len(samples) - 1 :]
    period = 60 + autocorrelation[60:160].argmax()
    return 16000 / period


def measure_formant(samples):
    frequencies, powers = signal.welch(samples, 16000, nperseg=64, nfft=1024)
    return frequencies[powers.argmax()]


@pytest.mark.parametrize(("pitch_factor", "formant_factor"), [(1.3, 1), (1.3, 1.3), (1.1, 1.3)])
def test_shift_voice_scales_pitch_and_formant_and_keeps_duration(pitch_factor, formant_factor):
    samples = shift_voice(make_vowel(), pitch_factor, formant_factor)
    assert measure_pitch(samples) == pytest.approx(VOWEL_PITCH_HZ * pitch_factor, rel=0.06)
    assert measure_formant(samples) == pytest.approx(VOWEL_FORMANT_HZ * formant_factor, rel=0.06)
    assert len(samples) == pytest.approx(16000, rel=0.05)


# The seeds are fixed because the VAD misses the speech in about one channel of 200.
@pytest.mark.parametrize("seed", range(20))
def test_simulate_channel_keeps_duration_level_and_speech(sample_audio, seed):
    samples = simulate_channel(sample_audio, np.random.default_rng(seed))
    assert len(samples) == pytest.approx(len(sample_audio), abs=2)
    assert compute_rms(samples) == pytest.approx(compute_rms(sample_audio), rel=0.3)
    assert find_speech(samples).duration > 2.5


@pytest.mark.parametrize("codec", CODECS)
def test_apply_codec_keeps_duration_and_level(sample_audio, codec):
    samples = apply_codec(sample_audio, codec)
    assert len(samples) == pytest.approx(len(sample_audio), rel=0.2)
    assert compute_rms(samples) == pytest.approx(compute_rms(sample_audio), rel=0.2)


@given(st.sampled_from(list(AUGMENTATIONS)), st.integers(1100, 9000), st.integers(0, 999))
def test_augmentation_short_speech_returns_samples_in_range(sample_audio, name, length, seed):
    samples = AUGMENTATIONS[name](sample_audio[5000 : 5000 + length], np.random.default_rng(seed))
    assert 0 < np.abs(samples).max() <= 1


@pytest.mark.parametrize("seed", range(6))
def test_simulate_field_recording_keeps_duration_and_speech(sample_audio, seed):
    samples = simulate_field_recording(sample_audio, np.random.default_rng(seed))
    assert len(samples) == len(sample_audio)
    assert not np.allclose(samples, sample_audio, atol=0.01)
    assert find_speech(samples).duration > find_speech(sample_audio).duration / 2
