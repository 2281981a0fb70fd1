import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from material import voice

from agerouter.audio import load_channels
from agerouter.audio.activity import find_sounds
from agerouter.audio.augment import noise
from agerouter.audio.chunks import AudioChunk, split_into_chunks
from agerouter.audio.samples import Span, rms, seconds
from agerouter.audio.speech import find_speech
from agerouter.audio.timeline import measure_overlap, separate_words
from agerouter.experiments.checks.degradations import add_rumble, simulate_whispering


@given(st.lists(st.tuples(st.floats(0, 9), st.floats(0.2, 4)), min_size=1, max_size=40))
def test_split_into_chunks_keeps_every_sound_within_the_length_limit(pauses_and_lengths):
    edges = list(itertools.accumulate(itertools.chain(*pauses_and_lengths)))
    sounds = list(map(Span, edges[::2], edges[1::2]))
    chunks = list(split_into_chunks(sounds, Span(0, edges[-1] + 5), 20, 2))
    for sound in sounds:
        longest_overlap = max(measure_overlap(chunk.spans, sound) for chunk in chunks)
        assert longest_overlap == pytest.approx(sound.seconds, abs=1e-4)
    for chunk in chunks:
        assert sum(span.seconds for span in chunk.spans) <= 22.001
    for before, after in itertools.pairwise(chunks):
        assert after.limits.start < before.limits.end


@pytest.mark.parametrize("sounds", [[Span(1.5, 2.0)], [Span(1.0, 2.0), Span(3.2, 3.8)]])
def test_split_into_chunks_without_trimming_keeps_a_short_clip_whole(sounds):
    [chunk] = split_into_chunks(sounds, Span(0, 4), 20, 2, trim_silence=False)
    assert chunk.spans == (Span(0, 4),)


def test_audio_chunk_maps_times_across_a_removed_silence():
    chunk = AudioChunk((Span(1, 3), Span(10, 12)))
    assert chunk.to_chunk_time(Span(10.5, 11)) == (2.5, 3)
    assert chunk.to_recording_time(Span(2.5, 3)) == (10.5, 11)
    assert chunk.to_recording_time(Span(1.5, 2.1)) == (2.5, 3)


@given(st.lists(st.tuples(st.floats(-1, 4), st.floats(0, 1)), max_size=9), st.floats(0, 3))
def test_separate_words_gives_ordered_positive_durations(starts_and_lengths, limit):
    spans = [Span(start, start + length) for start, length in sorted(starts_and_lengths)]
    result = separate_words(spans, Span(0, limit))
    assert all(span.seconds > 0.01 for span in result)
    assert all(before.end <= after.start for before, after in itertools.pairwise(result))


@pytest.mark.parametrize("seed", range(4))
def test_find_sounds_ignores_stationary_noise(seed):
    assert find_sounds(noise(30 * 16000, np.random.default_rng(seed)) / 10) == []


def test_find_sounds_ignores_silence():
    assert find_sounds(np.zeros(48000, np.float32)) == []


def test_find_sounds_finds_whispering(speech):
    whispered = np.pad(simulate_whispering(speech, np.random.default_rng(0)), 32000)
    start, end = find_speech(speech).span
    assert measure_overlap(find_sounds(whispered), Span(start + 2, end + 2)) > 0.9 * (end - start)


def test_find_speech_is_unchanged_by_rumble(speech):
    degraded = add_rumble(speech, np.random.default_rng(0))
    assert find_speech(degraded).span == pytest.approx(find_speech(speech).span, abs=0.2)


@pytest.mark.parametrize(("gain", "delay"), [(0.03, 0), (0.2, 160), (0.01, 800)])
def test_load_channels_mutes_crosstalk(gain, delay):
    first, second = voice("adult"), voice("child")
    direct = np.stack(
        [np.pad(first, (0, len(second) + 16000)), np.pad(second, (len(first) + 16000, 0))]
    )
    recording = direct + gain * np.roll(direct[::-1], delay, axis=1)
    for samples, expected in zip(load_channels(recording), direct, strict=True):
        assert find_speech(samples).span == pytest.approx(find_speech(expected).span, abs=0.2)
        assert rms(samples - expected) < 0.05 * rms(expected)


def test_load_channels_keeps_a_quiet_voice_that_overlaps_a_loud_one():
    loud, quiet = voice("elderly"), voice("child") / 10
    recording = np.stack([loud, np.pad(quiet, (8000, len(loud) - len(quiet) - 8000))])
    np.testing.assert_array_equal(list(load_channels(recording)), recording)


def test_load_channels_keeps_one_of_two_identical_channels(speech):
    first, second = load_channels(np.stack([speech, speech]))
    assert find_speech(first).seconds > seconds(speech) / 2
    assert find_speech(second).seconds == 0
