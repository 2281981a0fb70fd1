"""The router on single speakers, and the calls that evaluation and integrations use."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from audio_factories import SAMPLE_TEXT, make_conversation, make_speech

import agerouter
from agerouter.audio.augment import generate_noise
from agerouter.bundle.routes import Route
from agerouter.errors import LanguageError
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.runner import PipelineHooks
from agerouter.scoring import count_errors
from agerouter.types.chunking import ChunkingConfig
from agerouter.types.hypothesis import Hypothesis


class ConstantRecognizer:
    chunking_config = ChunkingConfig(max_seconds=60, max_pause_seconds=10)

    def __init__(self, text):
        self.text = text

    def transcribe_chunks(self, chunks, decoding):
        return iter([Hypothesis(self.text, [])] * len(chunks))


@pytest.fixture(scope="module")
def conversation_recording():
    samples, _ = make_conversation("adult", "child", "adult")
    return AnalyzedRecording(samples)


@pytest.mark.parametrize(("group", "expected_route"), [("child", "child"), ("adult", "baseline")])
def test_transcribe_one_speaker_takes_group_route(router, group, expected_route):
    transcript = router.transcribe(make_speech(group, 30))
    assert transcript.decision == router.decide(make_speech(group, 30))
    assert transcript.decision.group == group
    assert transcript.decision.route == expected_route
    assert sum(transcript.decision.probabilities.values()) == pytest.approx(1)
    assert transcript.language == "en"
    assert {segment.route for segment in transcript.segments} == {expected_route}
    assert count_errors(SAMPLE_TEXT, transcript.text).errors <= 3


def test_decide_other_language_returns_baseline(router):
    assert router.decide(make_speech("child"), language="German").route == "baseline"
    assert router.decide(make_speech("child"), language="en-GB").route == "child"


def test_transcribe_language_that_no_engine_has_raises_without_loading(sample_audio, monkeypatch):
    monkeypatch.setattr(
        "agerouter.pipeline.models.load_engine", lambda *_: pytest.fail("a model was loaded")
    )
    with pytest.raises(LanguageError, match="no language 'zu'"):
        agerouter.load("parakeet").transcribe(sample_audio, language="zu")


@pytest.mark.parametrize("route", [None, "child", "baseline"])
def test_transcribe_silence_and_noise_give_no_text(router, route):
    noise = generate_noise(48000, np.random.default_rng(0)) / 9
    for samples in (np.zeros(48000), np.zeros(1), noise):
        transcript = router.transcribe(samples, route=route)
        assert transcript.text == ""
        assert transcript.segments == []
        assert transcript.decision.group is None


def test_transcribe_speech_missed_by_vad_is_kept(router, sample_audio, monkeypatch):
    monkeypatch.setattr("agerouter.audio.vad.SPEECH_THRESHOLD", 2)
    transcript = router.transcribe(sample_audio)
    assert transcript.text == SAMPLE_TEXT
    assert transcript.decision.route == "baseline"


def test_decide_surrounding_silence_does_not_change_group(router):
    assert router.decide(np.pad(make_speech("child", 31), 160_000)).group == "child"


def test_decide_short_speech_returns_baseline(router):
    decision = router.decide(make_speech("child")[2000:8000])
    assert decision.route == "baseline"
    assert "too short" in decision.reason


def test_transcribe_on_threads_matches_one_thread(router):
    cases = [("child", None), ("adult", None), ("elderly", "child")]

    def transcribe_case(case):
        group, route = case
        return router.transcribe(make_speech(group), route=route, language="en")

    expected = list(map(transcribe_case, cases))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(transcribe_case, cases * 2)) == expected * 2


def test_transcribe_other_base_model_raises(enabled_route_bundle, sample_audio):
    router = agerouter.load(enabled_route_bundle, base_model="openai/whisper-base")
    with pytest.raises(agerouter.AgeRouterError, match="unchanged copy of openai/whisper-tiny"):
        router.transcribe(sample_audio)


@pytest.mark.parametrize(
    ("hook_fields", "expected_routes"),
    [
        ({}, ["baseline", "child", "baseline"]),
        ({"turn_filter": lambda routed: routed.turn.decision.group == "child"}, ["child"]),
        ({"single_turn": True}, ["baseline"]),
    ],
)
def test_process_recording_applies_hooks(
    router, conversation_recording, hook_fields, expected_routes
):
    hooks = PipelineHooks(wrap_recognizer=lambda _: ConstantRecognizer("Text."), **hook_fields)
    options = router.parse_options(language="en")
    result = router.process_recording(conversation_recording, options, hooks=hooks)
    assert [chunk.route for chunk in result.chunks] == expected_routes
    assert result.transcript.text.split() == ["Text."] * len(expected_routes)


def test_clone_with_routes_shares_classifier_and_leaves_original(router, conversation_recording):
    recognizers = {"baseline": ConstantRecognizer("Host."), "adult": ConstantRecognizer("Adult.")}
    clone = router.clone_with_routes([Route.create("adult")], recognizers)
    result = clone.process_recording(conversation_recording, clone.parse_options(language="en"))
    assert result.transcript.text == "Adult. Host. Adult."
    assert clone.models.get_classifier("opensmile") is router.models.get_classifier("opensmile")
    assert list(router.policy.routes) == ["baseline", "child"]
