"""Recordings with several speakers, turns or channels."""

import itertools

import numpy as np
import pytest
import torch
from audio_factories import SAMPLE_TEXT, make_conversation, make_speech
from hypothesis import given
from hypothesis import strategies as st

import agerouter
from agerouter.audio.augment import generate_noise
from agerouter.audio.segmentation import measure_overlap
from agerouter.pipeline.diarizers import resolve_turn_overlaps
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.routing import TurnBuilder
from agerouter.pipeline.speaker_turns import LabelledSegment
from agerouter.runtime.scheduler import Job
from agerouter.scoring import count_errors
from agerouter.types.span import Span


def list_routes(turns):
    return [turn.decision.route for turn in turns]


def assert_repeats_sample(transcript, repeat_count):
    reference = " ".join([SAMPLE_TEXT] * repeat_count)
    assert count_errors(reference, transcript.text).errors <= 2 * repeat_count


@pytest.mark.parametrize("classifier", ["opensmile", "encoder"])
def test_transcribe_conversation_routes_each_turn(enabled_route_bundle, classifier):
    router = agerouter.load(enabled_route_bundle, classifier=classifier)
    groups = ["adult", "child", "elderly", "adult"]
    samples, starts = make_conversation(*groups)
    transcript = router.transcribe(samples)
    assert list_routes(transcript.turns) == ["baseline", "child", "baseline", "baseline"]
    assert [turn.decision.group for turn in transcript.turns] == groups
    assert [turn.start for turn in transcript.turns] == pytest.approx(starts, abs=0.4)
    for segment in transcript.segments:
        midpoint = (segment.start + segment.end) / 2
        assert (segment.route == "child") == (starts[1] < midpoint < starts[2])
        assert segment.group == groups[np.searchsorted(starts, midpoint) - 1]
    assert transcript.decision == router.decide(samples)
    assert "turn by turn" in transcript.decision.reason
    assert_repeats_sample(transcript, 4)


def test_route_recording_language_without_routes_keeps_turns_on_baseline(router):
    samples, _ = make_conversation("adult", "child", "adult")
    options = router.parse_options(language="de")
    turns = [routed.turn for routed in router.route_recording(AnalyzedRecording(samples), options)]
    assert [turn.decision.group for turn in turns] == ["adult", "child", "adult"]
    assert set(list_routes(turns)) == {"baseline"}


def test_select_draft_routes_equals_routing_the_full_recording(router):
    samples, _ = make_conversation("adult", "child", "adult")
    recording = AnalyzedRecording(samples)
    spans = recording.speech_segments
    decisions = itertools.cycle(map(router.policy.select_route_for_group, ["adult", "child"]))
    segments = [LabelledSegment(span, next(decisions), "SPEAKER_00") for span in spans]
    builder = TurnBuilder(recording, segments, router.policy, router.parse_options())
    assert len(spans) >= 3
    for start, end in itertools.combinations(range(len(spans) + 1), 2):
        region = spans[start:end]
        languages = [{"de": 1.0} if span in region else {} for span in spans]
        expected = [routed for routed in builder.select_routes(languages) if routed.turn.language]
        assert builder.select_draft_routes("de", region) == expected


def test_transcribe_long_pause_gives_no_words(router, sample_audio):
    pause = generate_noise(70 * 16000, np.random.default_rng(0)) / 300
    samples = np.concatenate([sample_audio, pause, sample_audio])
    transcript = router.transcribe(samples, language="en")
    assert transcript.text == f"{SAMPLE_TEXT} {SAMPLE_TEXT}"
    assert 70 < transcript.segments[-1].start < 76


def test_transcribe_user_turns_pools_each_speaker(router):
    samples, starts = make_conversation("adult", "child", "adult", "child")
    ends = [*(starts[1:] - 0.4), starts[3] + 0.45]  # the last turn is one word
    speakers = ["teacher", "pupil"] * 2
    user_turns = list(zip(starts, ends, speakers, strict=True))
    transcript = router.transcribe(samples, turns=user_turns[::-1], language="en")
    assert list_routes(transcript.turns) == ["baseline", "child"] * 2
    assert [turn.speaker for turn in transcript.turns] == speakers
    with pytest.raises(agerouter.AgeRouterError, match="starts at 500 s"):
        router.transcribe(samples, turns=[(500, 900, "in milliseconds")])


@given(st.lists(st.tuples(st.floats(0, 59), st.floats(0, 9), st.sampled_from("ab")), max_size=9))
def test_resolve_turn_overlaps_covers_each_turn_once(turn_parameters):
    user_turns = [(start, start + duration, name) for start, duration, name in turn_parameters]
    spans = [span for span, _ in resolve_turn_overlaps(user_turns, 60)]
    for previous_span, next_span in itertools.pairwise(spans):
        assert previous_span.start < previous_span.end <= next_span.start
    for start, end, _ in user_turns:
        assert measure_overlap(spans, Span(start, end)) >= min(end, 60) - start - 0.11


def test_transcribe_channels_routes_separately_and_interleaves(router):
    samples = np.zeros((16000 * 15, 2), np.float32)
    for start, channel, group in ((0, 0, "adult"), (5, 1, "child"), (10, 0, "adult")):
        speech = make_speech(group, 40)
        samples[16000 * start :][: len(speech), channel] = speech
    transcript = router.transcribe(samples, channels=True)
    segments = transcript.segments
    assert [segment.channel for segment in segments] == [0, 1, 0]
    assert [segment.route for segment in segments] == ["baseline", "child", "baseline"]
    assert [segment.start for segment in segments] == pytest.approx([0, 5, 10], abs=0.5)
    assert_repeats_sample(transcript, 3)


def test_transcribe_one_word_follows_speaker_history(router):
    pupil = agerouter.Speaker()
    word = make_speech("child")[2000:8000]
    assert router.decide(word, speaker=pupil).route == "baseline"
    router.decide(make_speech("child", 30), speaker=pupil)
    assert router.transcribe(word, speaker=pupil, language="en").decision.route == "child"


def test_decide_groups_and_age_override_classifier(enabled_route_bundle, router):
    adult_router = agerouter.load(enabled_route_bundle, groups=["adult", "elderly"])
    samples, _ = make_conversation("child", "child", "child")
    assert adult_router.decide(samples).route == "baseline"
    assert router.decide(make_speech("child"), age=45).route == "baseline"
    assert router.decide(make_speech("adult"), age=7).route == "child"


def test_run_pipeline_thread_count_does_not_change_text(enabled_route_bundle):
    router = agerouter.load(enabled_route_bundle, classifier="encoder")
    samples, _ = make_conversation("adult", "adult", "child", "child", "adult", "child")
    options = router.parse_options(language="en")
    progress_fractions = []
    transcripts = []
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        job = Job(on_progress=progress_fractions.append)
        transcripts.append(router.run_pipeline(samples, options, job))
    assert list_routes(transcripts[0].turns) == ["baseline", "child"] * 2
    assert max(progress_fractions) == 1
    assert transcripts[0].text == transcripts[1].text


@pytest.mark.parametrize(("is_conditioned", "expected_text"), [(False, ""), (True, SAMPLE_TEXT)])
def test_transcribe_passes_previous_text_only_on_request(
    router, sample_audio, decoded_chunks, is_conditioned, expected_text
):
    samples = np.tile(np.pad(sample_audio, (0, 48000)), 2)
    router.transcribe(samples, language="en", age=30, condition_on_previous_text=is_conditioned)
    assert [chunk.previous_text for chunk in decoded_chunks] == ["", expected_text]
