"""`wrap` and `child_model`, with each host's real library and whisper-tiny."""

import copy
import dataclasses
import functools
import io
import pickle
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from types import GeneratorType, SimpleNamespace

import av
import numpy as np
import pytest
import soundfile
import torch
import whisper
from audio_factories import SAMPLE_PATH, SAMPLE_TEXT, TINY_WHISPER, make_conversation, make_speech
from faster_whisper import BatchedInferencePipeline, WhisperModel
from transformers import pipeline

import agerouter
from agerouter.bundle.store import Bundle
from agerouter.errors import ModelError
from agerouter.integrations.base import HostCall, get_entry_point
from agerouter.integrations.models import ROUTE_ATTRIBUTE
from agerouter.integrations.registry import create_host_backend
from agerouter.integrations.results import extract_text
from agerouter.pipeline.language import LanguageDetector
from agerouter.pipeline.speaker_turns import SpeakerClassifier
from agerouter.types.decision import SpeakerScores

WHISPER_OPTIONS = {"language": "en", "word_timestamps": True}
FASTER_WHISPER_OPTIONS = WHISPER_OPTIONS | {"beam_size": 1}
OPTIONS_BY_HOST = {
    "openai": WHISPER_OPTIONS | {"fp16": False},
    "faster": FASTER_WHISPER_OPTIONS,
    "batched": FASTER_WHISPER_OPTIONS,
    "transformers": {
        "return_timestamps": "word",
        "generate_kwargs": {"language": "en", "num_beams": 1},
    },
}


@pytest.fixture(scope="module")
def hosts(export_tiny_route):
    faster_model = WhisperModel(export_tiny_route("baseline", "ctranslate2"), compute_type="int8")
    return {
        "openai": whisper.load_model(export_tiny_route("baseline", "openai"), "cpu"),
        "faster": faster_model,
        "batched": BatchedInferencePipeline(faster_model),
        "transformers": pipeline("automatic-speech-recognition", TINY_WHISPER),
    }


@pytest.fixture
def wrap(enabled_route_bundle):
    """Return `agerouter.wrap` with the tiny bundle's classifier."""
    return functools.partial(agerouter.wrap, bundle=enabled_route_bundle)


def transcribe_as_host(audio, **options):
    return "host"


def transcribe_as_specialist(audio, **options):
    return "specialist"


def collect_result(result):
    """Return `result`, with faster-whisper's as a comparable (list of segments, language)."""
    if isinstance(result, tuple):
        segments, info = result
        return list(segments), info.language
    return result


def get_word_starts(result):
    if isinstance(result, tuple):
        return [word.start for segment in result[0] for word in segment.words]
    if "chunks" in result:
        return [chunk["timestamp"][0] for chunk in result["chunks"]]
    return [word["start"] for segment in result["segments"] for word in segment["words"]]


def get_word_speakers(result):
    if isinstance(result, tuple):
        return [word.speaker for segment in result[0] for word in segment.words]
    if "chunks" in result:
        return [chunk["speaker"] for chunk in result["chunks"]]
    return [word["speaker"] for segment in result["segments"] for word in segment["words"]]


def get_last_routes(wrapped):
    return [decision.route for decision in wrapped.last_decisions]


def describe_structure(value):
    """Return the types and keys of `value` recursively, using each sequence's first item."""
    if dataclasses.is_dataclass(value):
        return type(value), describe_structure(vars(value))
    if isinstance(value, dict):  # `turns=True` adds the speaker
        return {key: describe_structure(item) for key, item in value.items() if key != "speaker"}
    if isinstance(value, list | tuple):
        return type(value), [describe_structure(item) for item in value[:1]]
    return float if isinstance(value, float) else type(value)


@pytest.mark.parametrize("host_name", OPTIONS_BY_HOST)
def test_wrap_with_child_model_routes_children_and_leaves_adults_unchanged(
    host_name, hosts, wrap, enabled_route_bundle, monkeypatch
):
    host = hosts[host_name]
    options = OPTIONS_BY_HOST[host_name]
    agerouter.child_model(host, enabled_route_bundle)
    monkeypatch.setattr(socket.socket, "connect", None)  # the cached export needs no network
    wrapped = wrap(host, child=agerouter.child_model(host, enabled_route_bundle))
    assert isinstance(wrapped, type(host))

    host_result = get_entry_point(host)(make_speech("adult"), **options)
    adult_result = get_entry_point(wrapped)(make_speech("adult"), **options)
    assert type(adult_result) is type(host_result)
    if isinstance(adult_result, tuple):
        assert isinstance(adult_result[0], GeneratorType)
    assert collect_result(adult_result) == collect_result(host_result)
    assert wrapped.last_decision.route == "baseline"

    child_result = collect_result(get_entry_point(wrapped)(make_speech("child"), **options))
    assert "yellow flower" in extract_text(child_result)
    assert wrapped.last_decision.route == "child"
    word_starts = get_word_starts(child_result)
    assert word_starts == sorted(word_starts)
    assert 2 < word_starts[-1] < 3.6
    assert len(set(word_starts)) > 9


def test_wrap_with_child_model_routes_only_its_language_and_passes_it(
    hosts, wrap, enabled_route_bundle
):
    host = hosts["faster"]
    wrapped = wrap(host, child=lambda: agerouter.child_model(host, enabled_route_bundle))
    wrapped.transcribe(make_speech("child"), "de")
    assert wrapped.last_decision.route == "baseline"
    wrapped.transcribe(make_speech("child"), "en", "translate")
    assert wrapped.last_decision.route == "baseline"
    _, info = wrapped.transcribe(make_speech("child"), None)
    assert wrapped.last_decision.route == "child"
    assert info.language == "en"
    assert info.language_probability == 1


def test_child_model_host_of_another_size_raises(hosts):
    large_model = whisper.model.Whisper(whisper.ModelDimensions(80, 1, 1280, 1, 0, 1, 1, 4, 1, 0))
    with pytest.raises(ModelError, match="your Whisper is large"):
        agerouter.child_model(large_model)
    for host in hosts.values():
        with pytest.raises(ModelError, match="your Whisper is tiny"):
            agerouter.child_model(host)


def test_wrap_transformers_list_and_generator_route_each_input(hosts, wrap):
    host = hosts["transformers"]
    options = {"generate_kwargs": {"num_beams": 1, "language": "en"}}
    wrapped = wrap(host, child=lambda inputs, **_: [{"text": "child"}] * len(inputs))

    def generate_inputs():
        for group in ("child", "adult", "child"):
            yield {"raw": make_speech(group), "sampling_rate": 16000}

    results = wrapped(list(generate_inputs()), **options)
    assert [result["text"].strip() for result in results] == ["child", SAMPLE_TEXT, "child"]
    assert get_last_routes(wrapped) == ["child", "baseline", "child"]
    lazy_inputs = generate_inputs()
    assert next(wrapped(lazy_inputs, **options)) == {"text": "child"}
    assert len(list(lazy_inputs)) == 2
    assert wrapped.tokenizer is host.tokenizer


def test_wrap_open_file_and_pipe_are_routed_and_reach_model_complete(hosts, wrap, tmp_path):
    path = tmp_path / "child.wav"
    soundfile.write(path, make_speech("child"), 16000)
    host = hosts["faster"]
    wrapped = wrap(host, child=host)
    expected_text = extract_text(host.transcribe(str(path), **FASTER_WHISPER_OPTIONS))
    with path.open("rb") as file:
        pipe = SimpleNamespace(read=io.BytesIO(path.read_bytes()).read)
        for audio in (file, pipe):
            result = wrapped.transcribe(audio, **FASTER_WHISPER_OPTIONS)
            assert extract_text(result) == expected_text
            assert wrapped.last_decision.route == "child"


def test_wrap_function_receives_each_audio_type_unchanged(wrap):
    samples = make_speech("child")
    file = io.BytesIO()
    soundfile.write(file, samples, 16000, format="WAV", subtype="FLOAT")
    file.seek(0)
    wrapped = wrap(transcribe_as_host, child=lambda audio, sr=16000: audio)
    for audio in (samples, torch.tensor(samples), file, file.getvalue(), (16000, samples)):
        assert wrapped(audio) is audio
    assert file.tell() == 0
    upsampled = np.repeat(samples, 2)
    assert wrapped(audio=upsampled, sr=32000) is upsampled


@pytest.mark.parametrize("audio", [np.zeros(16000), make_speech("elderly"), "absent.wav", None])
def test_wrap_silence_other_group_or_unreadable_audio_calls_host(wrap, audio):
    wrapped = wrap(transcribe_as_host, child=lambda: pytest.fail("the child model was loaded"))
    assert wrapped(audio) == "host"


def test_wrap_on_threads_keeps_decisions_separate_and_loads_once(wrap):
    loaded_models = []
    decisions = []

    def load_elderly_model():
        loaded_models.append(transcribe_as_specialist)
        return transcribe_as_specialist

    wrapped = wrap(transcribe_as_host, elderly=load_elderly_model, on_decision=decisions.append)

    def transcribe_group(group):
        return wrapped(make_speech(group)), wrapped.last_decision.group

    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(transcribe_group, ["elderly", "adult"] * 4))
    assert results == [("specialist", "elderly"), ("host", "adult")] * 4
    assert len(loaded_models) == 1
    assert len(decisions) == 8
    assert wrapped.last_decision is None


def test_evaluate_wrapped_function_scores_each_model_without_reusing_hypotheses(
    wrap, manifests, tmp_path
):
    for child, expected_wer in (
        (lambda path: {"text": SAMPLE_TEXT}, 0),
        (transcribe_as_specialist, 100),
    ):
        wrapped = wrap(transcribe_as_host, child=child)
        scores = agerouter.evaluate(wrapped, manifests.test, tmp_path).groups["child"]
        assert scores.baseline.wer == 100
        assert scores.oracle.wer == expected_wer
        assert scores.automatic["opensmile"].wer == expected_wer


def test_evaluate_wrapped_library_model_scores_host(hosts, wrap, manifests, tmp_path):
    wrapped = wrap(hosts["faster"])
    results = agerouter.evaluate(wrapped, manifests.test, tmp_path, options={"beam_size": 1})
    assert results.groups["adult"].baseline.wer == 0


def test_evaluate_wrapped_host_passes_options_to_models_and_routing(wrap, manifests, tmp_path):
    received_options = set()

    def transcribe_baseline(audio, language=None, task="transcribe", beam_size=5):
        received_options.add((language, task, beam_size))
        return SAMPLE_TEXT

    wrapped = wrap(transcribe_baseline, child=lambda audio, **options: SAMPLE_TEXT, languages="en")
    for options, expected_route, expected_options in (
        ({"beam_size": 2}, "child", ("en", "transcribe", 2)),
        ({"language": "de"}, "baseline", ("de", "transcribe", 5)),
        ({"task": "translate"}, "baseline", ("en", "translate", 5)),
    ):
        received_options.clear()
        results = agerouter.evaluate(
            wrapped, manifests.test, tmp_path, options=options, every_classifier=False
        )
        assert results.groups["child"].automatic["opensmile"].routes == {expected_route: 1}
        assert received_options == {expected_options}


@pytest.mark.parametrize("child_probability", [0.001, 0.05, 0.2, 0.35, 0.49, 0.9])
def test_wrap_loader_routes_like_loaded_model(
    base_router, sample_audio, monkeypatch, child_probability
):
    def transcribe_child(audio, language=None):
        return "child"

    child_route = Bundle.open("base").settings.routes_by_name["child"]
    setattr(transcribe_child, ROUTE_ATTRIBUTE, child_route)
    probabilities = {"child": child_probability, "adult": 1 - child_probability, "elderly": 0.0}
    scores = SpeakerScores(probabilities, 3.0)
    monkeypatch.setattr(SpeakerClassifier, "score_speaker", lambda *_: scores)
    decision = base_router.decide(sample_audio, language="en")
    expected_text = "child" if decision.route == "child" else "host"
    for child in (transcribe_child, lambda: transcribe_child):
        wrapped = agerouter.wrap(transcribe_as_host, child=child, bundle="base")
        assert wrapped(sample_audio, language="en") == expected_text


@pytest.mark.parametrize(("owner", "name"), [(av, "open"), (SpeakerClassifier, "score_speaker")])
def test_wrap_internal_error_propagates(wrap, monkeypatch, owner, name):
    def raise_internal_error(*_, **__):
        raise TypeError("an internal error")

    monkeypatch.setattr(owner, name, raise_internal_error)
    with pytest.raises(TypeError, match="an internal error"):
        wrap(transcribe_as_host, child=transcribe_as_specialist)(SAMPLE_PATH)


def test_wrap_single_expected_group_routes_even_short_speech(wrap):
    wrapped = wrap(transcribe_as_host, child=transcribe_as_specialist, groups="child")
    assert wrapped(make_speech("adult")[2000:8000]) == "specialist"


@pytest.mark.parametrize("host_name", OPTIONS_BY_HOST)
def test_wrap_with_router_returns_host_types_and_merges_turns(host_name, hosts, wrap, router):
    host = hosts[host_name]
    options = OPTIONS_BY_HOST[host_name]
    wrapped = wrap(host, child=router, turns=True)
    host_result = collect_result(get_entry_point(host)(make_speech("child"), **options))
    child_result = collect_result(get_entry_point(wrapped)(make_speech("child"), **options))
    assert describe_structure(child_result) == describe_structure(host_result)
    assert extract_text(child_result) == SAMPLE_TEXT
    assert wrapped.last_decision.route == "child"

    samples, turn_starts = make_conversation("adult", "child", "adult")
    merged_result = get_entry_point(wrapped)(samples, **options)
    if isinstance(merged_result, tuple):
        assert merged_result[1].duration == pytest.approx(len(samples) / 16000)
    merged_result = collect_result(merged_result)
    assert get_last_routes(wrapped) == ["baseline", "child", "baseline"]
    assert describe_structure(merged_result) == describe_structure(host_result)
    assert extract_text(merged_result) == " ".join([SAMPLE_TEXT] * 3)
    word_count = len(SAMPLE_TEXT.split())
    assert get_word_starts(merged_result)[::word_count] == pytest.approx(turn_starts, abs=0.5)
    expected_speakers = np.repeat(["SPEAKER_00", "SPEAKER_01", "SPEAKER_00"], word_count)
    assert get_word_speakers(merged_result) == expected_speakers.tolist()


def test_wrap_router_with_unknown_host_raises(wrap, router):
    with pytest.raises(agerouter.AgeRouterError, match="give a function"):
        wrap(transcribe_as_host, child=router)


def test_wrap_router_without_enabled_route_raises(hosts, wrap, router):
    with pytest.raises(agerouter.AgeRouterError, match="no elderly route is enabled"):
        wrap(hosts["faster"], elderly=router)


def test_wrap_english_only_host_skips_language_detection(wrap, router, monkeypatch):
    host = whisper.model.Whisper(whisper.ModelDimensions(80, 1, 4, 1, 0, 51864, 1, 4, 1, 0))
    monkeypatch.setattr(LanguageDetector, "detect_languages", None)
    result = wrap(host, child=router).transcribe(make_speech("child"))
    assert result["text"] == f" {SAMPLE_TEXT}"
    assert result["language"] == "en"


def test_transformers_options_are_resolved_from_each_source_and_copied_to_child_model(
    hosts, enabled_route_bundle
):
    default_host = hosts["transformers"]
    german_options = {"language": "de", "task": "translate"}
    generation_config = copy.deepcopy(default_host.model.generation_config)
    generation_config.language = "de"
    generation_config.task = "translate"
    forced_ids = default_host.tokenizer.get_decoder_prompt_ids(task="translate", language="de")
    configured_host = pipeline(
        "automatic-speech-recognition",
        TINY_WHISPER,
        generate_kwargs=german_options,
        max_new_tokens=3,
    )
    for host, kwargs in (
        (default_host, {"generate_kwargs": german_options}),
        (default_host, {"generate_kwargs": {"generation_config": generation_config}}),
        (default_host, {"generate_kwargs": {"forced_decoder_ids": forced_ids}}),
        (configured_host, {}),
    ):
        options = HostCall(create_host_backend(host), (), kwargs).options
        assert options["language"] == "de"
        assert options["task"] == "translate"

    child = agerouter.child_model(configured_host, enabled_route_bundle)
    english_options = {"language": "en", "task": "transcribe"}
    for model in (child, configured_host):
        result = model(make_speech("child"), generate_kwargs=english_options)
        assert result["text"] == " Our little dog"


@pytest.mark.parametrize("copy_function", [copy.copy, copy.deepcopy])
def test_wrap_copy_keeps_routing(wrap, copy_function):
    wrapped_copy = copy_function(wrap(transcribe_as_host, child=transcribe_as_specialist))
    assert wrapped_copy(make_speech("child")) == "specialist"
    assert wrapped_copy(make_speech("adult")) == "host"


def test_wrap_pickle_keeps_host_and_router(hosts, wrap, router):
    unpickled = pickle.loads(pickle.dumps(wrap(hosts["openai"], child=router)))
    assert extract_text(unpickled.transcribe(make_speech("child"))) == SAMPLE_TEXT
    assert unpickled.last_decision.route == "child"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_wrap_functions_with_undefined_annotations_are_accepted(wrap):
    def transcribe_adult(audio: Undefined, language: Undefined = "en") -> Undefined:  # noqa: F821
        return "adult"

    def load_child_model() -> Undefined:  # noqa: F821
        return lambda audio: "child"

    wrapped = wrap(transcribe_adult, child=load_child_model)
    assert wrapped(make_speech("adult")) == "adult"
    assert wrapped(make_speech("child")) == "child"
