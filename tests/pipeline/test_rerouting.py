"""Speakers of whom the baseline is uncertain. On random weights, that is every speaker."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import agerouter
from agerouter.bundle.routes import DevResult, Route
from agerouter.bundle.schema import BundleSettings, Thresholds
from agerouter.bundle.store import Bundle
from agerouter.pipeline import policy as policy_module
from agerouter.pipeline.policy import RoutingPolicy
from agerouter.pipeline.rerouting import SAMPLE_SECONDS
from agerouter.types.age import AgeGroup
from agerouter.types.span import SAMPLE_RATE

GAIN_INTERVAL = (-9, -2)
NEUTRAL_INTERVAL = (-1, 1)
LOSS_INTERVAL = (1, 3)
UNCERTAIN_PROBABILITIES = [0.9] * 50
ARGUMENTS = {"language": "en", "num_speakers": 1}


def make_table(*adult_intervals):
    def make_result(interval):
        wer = 20 + sum(interval) / 2
        return DevResult(speakers=9, words=99, baseline_wer=20, wer=wer, change_interval=interval)

    return {
        AgeGroup.CHILD: {"0": make_result(GAIN_INTERVAL)},
        AgeGroup.ADULT: {str(interval): make_result(interval) for interval in adult_intervals},
    }


def build_policy(adult_intervals=(GAIN_INTERVAL, NEUTRAL_INTERVAL), enabled=True, min_cost=None):
    table = make_table(*adult_intervals)
    route = Route.create("child", languages=["en"], table=table, enabled=enabled)
    return RoutingPolicy(BundleSettings(routes=[route], thresholds=Thresholds(min_cost=min_cost)))


def select_adult_route(policy, probabilities, language="en", task="transcribe"):
    decision = policy.select_route_for_group(AgeGroup.ADULT)
    return policy.apply_word_probabilities(decision, probabilities, language, task).route


@pytest.fixture
def router(random_parakeet_bundle, monkeypatch):
    monkeypatch.setattr(policy_module, "MAX_EXCESS_ERRORS", 0)  # a clip may give just one word
    bundle = Bundle.open(random_parakeet_bundle)
    bundle.settings.routes_by_name["child"].table = make_table(GAIN_INTERVAL, NEUTRAL_INTERVAL)
    return agerouter.Router(bundle)


@pytest.mark.parametrize(
    ("probabilities", "expected_route"),
    [
        ([], "baseline"),
        ([1.0] * 9 + [0.1], "baseline"),  # one rare name
        ([0.99] * 500, "baseline"),
        ([0.95] * 10, "baseline"),
        ([0.95] * 50, "child"),
        ([0.6] * 4, "child"),
    ],
)
def test_apply_word_probabilities_needs_excess_errors(probabilities, expected_route):
    assert select_adult_route(build_policy(), probabilities) == expected_route


@pytest.mark.parametrize(
    "policy_arguments",
    [
        {"adult_intervals": [NEUTRAL_INTERVAL]},
        {"adult_intervals": [GAIN_INTERVAL, LOSS_INTERVAL]},
        {"enabled": False},
        {"min_cost": 2},
    ],
)
def test_apply_word_probabilities_keeps_baseline_without_proven_route(policy_arguments):
    policy = build_policy(**policy_arguments)
    assert select_adult_route(policy, UNCERTAIN_PROBABILITIES) == "baseline"


@pytest.mark.parametrize("arguments", [{"language": "de"}, {"task": "translate"}])
def test_apply_word_probabilities_keeps_baseline_for_unsupported_speech(arguments):
    assert select_adult_route(build_policy(), UNCERTAIN_PROBABILITIES, **arguments) == "baseline"


@given(st.lists(st.floats(0, 1), max_size=50))
def test_apply_word_probabilities_keeps_named_baseline(probabilities):
    policy = build_policy()
    decision = policy.select_named_route("baseline")
    assert policy.apply_word_probabilities(decision, probabilities, "en", "transcribe") == decision


def test_transcribe_reports_route_of_uncertain_adult(router, sample_audio):
    transcript = router.transcribe(sample_audio, age=31, **ARGUMENTS)
    assert transcript.text == router.transcribe(sample_audio, route="child", **ARGUMENTS).text
    assert (transcript.decision.group, transcript.decision.route) == ("adult", "child")
    assert {segment.route for segment in transcript.segments} == {"child"}
    assert [summary.route for summary in transcript.speakers.values()] == ["child"]


def test_transcribe_decodes_speaker_who_stays_no_more_often(
    router, sample_audio, decoded_chunks, monkeypatch
):
    expected_text = router.transcribe(sample_audio, route="baseline", **ARGUMENTS).text
    expected_count = len(decoded_chunks)
    decoded_chunks.clear()
    monkeypatch.setattr(policy_module, "FLUENT_ERROR_RATE", 1.0)
    assert router.transcribe(sample_audio, age=31, **ARGUMENTS).text == expected_text
    assert len(decoded_chunks) == expected_count


def test_transcribe_all_samples_first_clips_and_moves_all(router, sample_audio, decoded_chunks):
    clips = [sample_audio[index:] for index in range(12)]
    speaker = agerouter.Speaker()
    transcripts = list(router.transcribe_all(clips, speaker=speaker, age=31, language="en"))
    assert {transcript.decision.route for transcript in transcripts} == {"child"}
    single_chunks = [chunk for chunk in decoded_chunks if not chunk.packed_spans]
    sampled_count = len(single_chunks) - len(clips)
    assert SAMPLE_SECONDS * SAMPLE_RATE / len(sample_audio) < sampled_count < len(clips)


def test_transcribe_moves_only_uncertain_speaker(router, sample_audio, monkeypatch):
    samples = np.tile(np.pad(sample_audio, (0, SAMPLE_RATE)), 3)
    turns = [(0, 4.5, "Ann"), (5.4, 10, "Bob"), (10.9, 15.4, "Ann")]
    arguments = {"turns": turns, "language": "en"}
    bob_words = router.transcribe(samples, route="baseline", **arguments).speakers["Bob"].words
    monkeypatch.setattr(policy_module, "MAX_EXCESS_ERRORS", 1.3 * bob_words)
    speakers = router.transcribe(samples, age=31, **arguments).speakers
    assert (speakers["Ann"].route, speakers["Bob"].route) == ("child", "baseline")


def test_transcribe_decodes_only_chunk_of_speaker_object_once(router, sample_audio, decoded_chunks):
    transcript = router.transcribe(sample_audio, speaker=agerouter.Speaker(), age=31, language="en")
    assert transcript.decision.route == "baseline"
    assert len(decoded_chunks) == 1
