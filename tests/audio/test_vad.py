"""Detection of speech and of other sounds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agerouter.audio.activity import find_sounds
from agerouter.audio.augment import generate_noise
from agerouter.audio.samples import get_duration
from agerouter.audio.segmentation import measure_overlap
from agerouter.audio.vad import find_speech, normalize_loudness
from agerouter.experiments.checks.degradations import add_rumble, simulate_whispering
from agerouter.types.span import Span


@given(st.integers(0, 999), st.integers(1, 300_000), st.sampled_from([0, 1e-4, 0.01, 0.2]))
def test_find_speech_silence_or_noise_finds_nothing(seed, length, gain):
    assert find_speech(gain * generate_noise(length, np.random.default_rng(seed))).duration == 0


@pytest.mark.parametrize("frequency", [50, 60, 120, 220, 440, 1000])
def test_find_speech_hum_or_tone_finds_nothing(frequency):
    tone = np.sin(2 * np.pi * frequency * np.arange(80000) / 16000).astype(np.float32)
    assert find_speech(tone / 4).duration == 0


@pytest.mark.parametrize("gain", [1, 1e-3])
def test_find_speech_any_level_finds_correct_span(sample_audio, gain):
    samples = np.pad(sample_audio * gain, (20 * 16000, 16000))
    speech = find_speech(samples)
    # The sample itself has 0.2 s of silence at each end.
    assert speech.span == pytest.approx((20.2, 19.8 + get_duration(sample_audio)), abs=0.4)
    assert len(speech.remove_silence(samples)) == pytest.approx(len(sample_audio) - 6400, abs=4000)


def test_find_speech_rumble_keeps_span(sample_audio):
    degraded_samples = add_rumble(sample_audio, np.random.default_rng(0))
    expected_span = find_speech(sample_audio).span
    assert find_speech(degraded_samples).span == pytest.approx(expected_span, abs=0.2)


def test_normalize_loudness_removes_gain(sample_audio):
    expected = normalize_loudness(sample_audio)
    np.testing.assert_allclose(normalize_loudness(sample_audio / 50), expected, atol=1e-5)


def test_normalize_loudness_click_stays_in_int16_range():
    click = np.zeros(16000, np.float32)
    click[9] = 1
    assert normalize_loudness(click).max() < 1


@pytest.mark.parametrize("seed", range(4))
def test_find_sounds_stationary_noise_finds_nothing(seed):
    assert find_sounds(generate_noise(30 * 16000, np.random.default_rng(seed)) / 10) == []


def test_find_sounds_silence_finds_nothing():
    assert find_sounds(np.zeros(48000, np.float32)) == []


def test_find_sounds_whispering_covers_speech(sample_audio):
    whispering = np.pad(simulate_whispering(sample_audio, np.random.default_rng(0)), 32000)
    start, end = find_speech(sample_audio).span
    expected_span = Span(start + 2, end + 2)
    assert measure_overlap(find_sounds(whispering), expected_span) > 0.9 * expected_span.duration
