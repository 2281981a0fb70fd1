"""Muting of crosstalk between the channels of a recording."""

import numpy as np
import pytest
from audio_factories import make_speech

from agerouter.audio import load_channels
from agerouter.audio.samples import compute_rms, get_duration
from agerouter.audio.vad import find_speech


@pytest.mark.parametrize(("gain", "delay_samples"), [(0.03, 0), (0.2, 160), (0.01, 800)])
def test_load_channels_crosstalk_is_muted(gain, delay_samples):
    adult_speech = make_speech("adult")
    child_speech = make_speech("child")
    clean_channels = np.stack(
        [
            np.pad(adult_speech, (0, len(child_speech) + 16000)),
            np.pad(child_speech, (len(adult_speech) + 16000, 0)),
        ]
    )
    recording = clean_channels + gain * np.roll(clean_channels[::-1], delay_samples, axis=1)
    for samples, expected in zip(load_channels(recording), clean_channels, strict=True):
        assert find_speech(samples).span == pytest.approx(find_speech(expected).span, abs=0.2)
        assert compute_rms(samples - expected) < 0.05 * compute_rms(expected)


def test_load_channels_quiet_overlapping_voice_is_unchanged():
    loud_speech = make_speech("elderly")
    quiet_speech = make_speech("child") / 10
    trailing_length = len(loud_speech) - len(quiet_speech) - 8000
    recording = np.stack([loud_speech, np.pad(quiet_speech, (8000, trailing_length))])
    np.testing.assert_array_equal(list(load_channels(recording)), recording)


def test_load_channels_identical_channels_keeps_only_first(sample_audio):
    first_channel, second_channel = load_channels(np.stack([sample_audio, sample_audio]))
    assert find_speech(first_channel).duration > get_duration(sample_audio) / 2
    assert find_speech(second_channel).duration == 0
