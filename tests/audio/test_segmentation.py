"""Speech segments, their grouping into chunks, and the adjustment of timestamps."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agerouter.audio.samples import compute_rms, get_duration
from agerouter.audio.segmentation import (
    CHUNK_MARGIN_SECONDS,
    MAX_SEGMENT_SECONDS,
    QUIET_LEVEL_RATIO,
    amplify_quiet_segments,
    compute_pauses,
    find_speech_segments,
    group_into_chunks,
    pad_spans,
    separate_words,
    snap_to_speech,
)
from agerouter.audio.vad import VAD_FRAME_SAMPLES, SpeechMask
from agerouter.types.span import Span

PAUSE_STRATEGY = st.sampled_from([0, 0.1, 0.5, 1.9, 2.1, 99])
NOISE_SAMPLES = np.random.default_rng(0).normal(0, 0.1, 3000 * VAD_FRAME_SAMPLES).astype(np.float32)


@st.composite
def generate_segments(draw):
    """Return sorted speech segments, and the span of the recording that contains them."""
    pauses_and_durations = draw(
        st.lists(st.tuples(PAUSE_STRATEGY, st.floats(0.3, 4)), min_size=1, max_size=40)
    )
    segments = []
    end = 0.0
    for pause, duration in pauses_and_durations:
        start = end + pause
        end = start + duration
        segments.append(Span(start, end))
    return segments, Span(0.0, end + draw(PAUSE_STRATEGY))


def assert_sorted_within(spans, bounds):
    times = [bounds.start, *itertools.chain(*spans), bounds.end]
    assert times == sorted(times)


@given(st.lists(st.integers(1, 300), min_size=1, max_size=10), st.booleans())
def test_find_speech_segments_are_short_and_cover_all_speech(run_lengths, starts_with_speech):
    run_labels = np.resize([starts_with_speech, not starts_with_speech], len(run_lengths))
    speech = SpeechMask(np.repeat(run_labels, run_lengths))
    samples = NOISE_SAMPLES[: sum(run_lengths) * VAD_FRAME_SAMPLES]
    segments = find_speech_segments(samples, speech)
    assert_sorted_within(segments, Span(0, get_duration(samples)))
    for segment in segments:
        assert 0 < segment.duration <= MAX_SEGMENT_SECONDS
    assert sum(map(speech.measure_duration_in, segments)) == pytest.approx(speech.duration)


def test_find_speech_segments_continuous_speech_splits_at_quietest_frame():
    samples = np.random.default_rng(0).normal(size=200 * VAD_FRAME_SAMPLES).astype(np.float32)
    samples[47500:49000] /= 9
    first_segment, second_segment = find_speech_segments(samples, SpeechMask(np.ones(200, bool)))
    assert 2.96 < first_segment.end < 3.07
    assert second_segment.start == first_segment.end
    assert second_segment.duration <= MAX_SEGMENT_SECONDS


@given(generate_segments(), st.floats(0, 2))
def test_pad_spans_contains_each_span_without_overlap(segments_and_bounds, margin_seconds):
    segments, bounds = segments_and_bounds
    padded_spans = pad_spans(segments, margin_seconds, bounds)
    assert_sorted_within(padded_spans, bounds)
    for segment, padded_span in zip(segments, padded_spans, strict=True):
        assert_sorted_within([segment], padded_span)
        assert padded_span.duration <= segment.duration + 2 * margin_seconds + 1e-9


@given(generate_segments(), st.sampled_from([20, 30]))
def test_group_into_chunks_has_each_segment_once_and_no_long_pause(
    segments_and_bounds, max_seconds
):
    segments, bounds = segments_and_bounds
    chunks = list(group_into_chunks(segments, bounds, max_seconds, max_pause_seconds=2.0))
    chunk_spans, segment_groups = zip(*chunks, strict=True)
    assert list(itertools.chain(*segment_groups)) == segments
    assert_sorted_within(chunk_spans, bounds)
    for chunk_span, chunk_segments in chunks:
        speech_seconds = chunk_segments[-1].end - chunk_segments[0].start
        assert_sorted_within(chunk_segments, chunk_span)
        assert chunk_span.duration <= max_seconds
        assert chunk_span.duration <= speech_seconds + 2 * CHUNK_MARGIN_SECONDS + 1e-9
        assert max(compute_pauses(chunk_segments), default=0) <= 2


def test_group_into_chunks_full_chunk_ends_at_longest_late_pause():
    starts = np.cumsum([0, 4.9, 3.1, 3.1, 3.1, 3.1, 3.1, 3.9, 3.1, 3.1, 3.1])
    segments = [Span(start, start + 3) for start in starts]
    chunks = group_into_chunks(segments, Span(0, 40), max_seconds=30, max_pause_seconds=2.0)
    assert [len(chunk_segments) for _, chunk_segments in chunks] == [7, 4]


@given(generate_segments(), st.floats(0, 1), st.floats(0, 1))
def test_snap_to_speech_shrinks_span_onto_speech(segments_and_bounds, fraction, other_fraction):
    segments, bounds = segments_and_bounds
    span = Span(*sorted([fraction * bounds.end, other_fraction * bounds.end]))
    snapped_span = snap_to_speech(span, segments)
    assert_sorted_within([snapped_span], span)
    if any(segment.start < span.end and span.start < segment.end for segment in segments):
        for time in snapped_span:
            assert any(segment.start <= time <= segment.end for segment in segments)


@given(st.lists(st.sampled_from([1, 0.5, 0.1, 0.02]), min_size=1, max_size=5))
def test_amplify_quiet_segments_changes_only_quiet_segments(gains):
    noise = NOISE_SAMPLES[:32000]
    segments = [Span(2 * index, 2 * index + 2) for index in range(len(gains))]
    samples = np.concatenate([gain * noise for gain in gains])
    original_samples = samples.copy()
    amplified_samples = amplify_quiet_segments(samples, segments)
    np.testing.assert_array_equal(samples, original_samples)
    min_gain = QUIET_LEVEL_RATIO * max(gains)
    for segment, gain in zip(segments, gains, strict=True):
        segment_samples = segment.slice_samples(amplified_samples)
        assert compute_rms(segment_samples) >= min_gain * compute_rms(noise)
        is_unchanged = np.array_equal(segment_samples, segment.slice_samples(original_samples))
        assert is_unchanged == (gain >= min_gain)


@given(st.lists(st.tuples(st.floats(-1, 4), st.floats(0, 1)), max_size=9), st.floats(0, 3))
def test_separate_words_returns_sorted_spans_of_positive_duration(starts_and_durations, end):
    spans = [Span(start, start + duration) for start, duration in sorted(starts_and_durations)]
    separated_spans = separate_words(spans, Span(0, end))
    for span in separated_spans:
        assert span.duration > 0.01
    for previous_span, next_span in itertools.pairwise(separated_spans):
        assert previous_span.end <= next_span.start
