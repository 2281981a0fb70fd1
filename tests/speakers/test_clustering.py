"""Clustering, on embeddings that are drawn around random voices."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agerouter.speakers.acoustics import FRAME_SECONDS
from agerouter.speakers.clustering import cluster_speakers
from agerouter.speakers.frames import EmbeddedSegment, average_frames
from agerouter.speakers.similarity import match_enrollments
from agerouter.types.span import Span, sum_durations
from agerouter.types.speakers import SpeakerCount

VOICES = np.random.default_rng(0).standard_normal((10, 64))


def make_segments(speaker_runs, seed=0, log_odds=(0,) * 10):
    """Return a segment every 5 s for each list of (speaker index, frame count) pairs."""
    rng = np.random.default_rng(seed)
    segments = []
    for index, runs in enumerate(speaker_runs):
        speakers = [speaker for speaker, frame_count in runs for _ in range(frame_count)]
        frames = VOICES[speakers] + rng.standard_normal((len(speakers), 64))
        embeddings = np.column_stack([frames, np.take(log_odds, speakers)]).astype(np.float32)
        span = Span(5.0 * index, 5.0 * index + FRAME_SECONDS * len(speakers))
        seconds = np.full(len(speakers), FRAME_SECONDS)
        segments.append(EmbeddedSegment(span, embeddings, seconds, np.ones(len(speakers))))
    return segments


def list_segment_indices(clusters):
    return [[int(span.start // 5) for span in cluster.spans] for cluster in clusters]


def test_cluster_speakers_finds_ten_speakers_across_blocks():
    segments = make_segments([[(index % 10, 30)] for index in range(200)])
    clusters = cluster_speakers(segments, SpeakerCount())
    assert list_segment_indices(clusters) == [list(range(start, 200, 10)) for start in range(10)]


def test_cluster_speakers_one_voice_is_divided_only_on_request():
    segments = make_segments([[(0, 30)]] * 12)
    assert len(cluster_speakers(segments, SpeakerCount())) == 1
    assert len(cluster_speakers(segments, SpeakerCount(maximum=2, expected=2))) == 1
    assert len(cluster_speakers(segments, SpeakerCount(2, 2, 2))) == 2


def test_cluster_speakers_repeated_phrases_add_no_evidence():
    phrases = make_segments([[(0, 18)], [(0, 18)]])
    offsets = [np.append(0.9 * VOICES[index], 0).astype(np.float32) for index in (1, 2)]
    segments = [
        phrase._replace(span=Span(start, start + 1.44), embeddings=phrase.embeddings + offset)
        for start, (phrase, offset) in zip(
            range(0, 120, 5), itertools.cycle(zip(phrases, offsets, strict=True))
        )
    ]
    assert len(cluster_speakers(segments, SpeakerCount())) == 1


def test_cluster_speakers_changes_speaker_within_segment():
    segments = make_segments([[(0, 40)], [(1, 40)], [(0, 22), (1, 25)]])
    first, second = cluster_speakers(segments, SpeakerCount())
    assert first.spans[-1] == pytest.approx((10, 10 + 22 * FRAME_SECONDS))
    assert second.spans[-1] == (first.spans[-1].end, segments[-1].span.end)


@pytest.mark.parametrize(("child_log_odds", "expected_count"), [(-6, 1), (6, 2)])
def test_cluster_speakers_one_word_needs_clear_age(child_log_odds, expected_count):
    segments = make_segments([[(0, 50)], [(1, 11)], [(0, 50)]], log_odds=(-6, child_log_odds))
    assert len(cluster_speakers(segments, SpeakerCount())) == expected_count


def test_cluster_speakers_reports_previous_voices():
    previous_voices = [average_frames([item]) for item in make_segments([[(0, 50)], [(1, 50)]] * 2)]
    [cluster] = cluster_speakers(make_segments([[(1, 30)]], 1), SpeakerCount(), previous_voices)
    assert cluster.previous_indices == {1, 3}


@settings(max_examples=40)
@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 3), st.integers(1, 25)), min_size=1, max_size=2),
        min_size=1,
        max_size=8,
    ),
    st.integers(1, 4),
    st.booleans(),
)
def test_cluster_speakers_covers_speech_once_within_maximum(speaker_runs, maximum, is_exact):
    segments = make_segments(speaker_runs)
    clusters = cluster_speakers(segments, SpeakerCount(maximum if is_exact else 1, maximum))
    spans = sorted(span for cluster in clusters for span in cluster.spans)
    assert 1 <= len(clusters) <= maximum
    assert all(span.duration > 0 for span in spans)
    assert all(first.end <= second.start for first, second in itertools.pairwise(spans))
    assert sum_durations(spans) == pytest.approx(sum_durations(item.span for item in segments))
    assert clusters[0].spans[0] == spans[0]


def test_match_enrollments_leaves_stranger_unnamed_unless_all_are_enrolled():
    voices = [average_frames([item]) for item in make_segments([[(0, 50)], [(1, 50)]])]
    enrollments = [average_frames([item]) for item in make_segments([[(1, 50)], [(2, 50)]], 1)]
    assert match_enrollments(voices, enrollments, is_closed_set=False) == {1: 0}
    assert match_enrollments(voices, enrollments, is_closed_set=True) == {0: 1, 1: 0}
