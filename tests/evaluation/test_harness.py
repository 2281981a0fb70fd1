import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import whisper
from audio_factories import (
    CORPORA_DIRECTORY,
    SAMPLE_PATH,
    SAMPLE_TEXT,
    TINY_WHISPER,
    make_conversation,
    make_speech,
)
from random_models import make_random_adapter

import agerouter
from agerouter.bundle.routes import Route
from agerouter.bundle.store import Bundle
from agerouter.corpus import Manifest, Utterance, read_manifest
from agerouter.corpus.splits import sample_evenly
from agerouter.engines.whisper.weights import load_whisper
from agerouter.errors import BundleError, ManifestError
from agerouter.evaluation.harness import evaluate, evaluate_systems
from agerouter.integrations.models import ROUTE_ATTRIBUTE
from agerouter.pipeline.router import Router
from agerouter.types.decision import get_serving_route

MINIMAL_SYSTEMS = {"every_classifier": False, "matrix": False}


def read_utterance_records(results_directory):
    lines = (results_directory / "utterances.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def write_single_word(directory):
    """Write a child's word that is too short to classify, and return its path."""
    path = directory / "word.wav"
    soundfile.write(path, make_speech("child")[2000:8000], 16000)
    return path


def write_conversation(directory, *groups):
    """Write a recording in which `groups` speak in turn, and return its utterance."""
    path = directory / "talk.wav"
    samples, _ = make_conversation(*groups)
    soundfile.write(path, samples, 16000)
    return Utterance("talk", path, " ".join([SAMPLE_TEXT] * len(groups)), language="en")


@pytest.fixture
def parakeet_router(random_parakeet, trained_bundle, tmp_path):
    """Return a router on the random Parakeet, with a random child adapter."""
    bundle = Bundle.open_or_create(tmp_path / "bundle")
    engine = bundle.load_training_engine(random_parakeet, "cpu")
    bundle.copy_classifiers_from(Bundle.open(trained_bundle))
    adapter = make_random_adapter(engine.create_loss().get_adapter_shapes())
    weights = bundle.add_weights("child", adapter.to_bytes())
    bundle.settings.put_routes(Route.create("child", weights=weights, languages=["en"]))
    return Router(bundle, device="cpu")


@pytest.mark.parametrize("router_fixture", ["router", "parakeet_router"])
def test_evaluate_systems_fresh_or_cached_equals_transcribe(
    router_fixture, request, tmp_path, decoded_chunks
):
    router = request.getfixturevalue(router_fixture)
    clip = write_conversation(tmp_path, "adult", "child")
    expected = router.transcribe(clip.audio, language="en", word_timestamps=True)
    assert len(expected.turns) == 2
    assert expected.segments[0].words

    def evaluate_transcript():
        decoded_chunks.clear()
        run = evaluate_systems(
            router, Manifest([clip]), tmp_path, stock=False, word_timestamps=True, **MINIMAL_SYSTEMS
        )
        return run.utterance_results[0].transcripts[router.classifier]

    assert evaluate_transcript() == expected
    assert decoded_chunks
    assert evaluate_transcript() == expected
    assert not decoded_chunks


def test_evaluate_automatic_system_matches_transcribe(router, manifests, tmp_path, decoded_chunks):
    manifest = read_manifest(manifests.test)
    results = evaluate(router, manifest, tmp_path)
    assert len(decoded_chunks) == 4  # each clip with each model, once
    for clip, record in zip(manifest.utterances, read_utterance_records(tmp_path), strict=True):
        transcript = router.transcribe(clip.audio, language="en")
        assert record["systems"]["opensmile"]["text"] == transcript.text
        assert record["systems"]["opensmile"]["route"] == transcript.decision.route
    stored_results = json.loads((tmp_path / "results.json").read_text())
    assert stored_results["normaliser"] == "agerouter-3"
    assert stored_results["groups"]["elderly"] is None
    uars = [scores["utterances"]["uar"] for scores in stored_results["classifiers"].values()]
    assert uars == [100, 100]
    assert "the elderly" not in str(results)


def test_evaluate_truncated_store_or_changed_audio_decodes_only_what_is_missing(
    router, manifests, tmp_path, decoded_chunks
):
    manifest = read_manifest(manifests.test)
    expected = evaluate(router, manifest, tmp_path, stock=False)
    hypotheses_path = tmp_path / "hypotheses.jsonl"
    hypotheses_path.write_bytes(hypotheses_path.read_bytes()[:-20])
    decoded_chunks.clear()
    assert evaluate(router, manifest, tmp_path, stock=False) == expected
    assert len(decoded_chunks) == 1

    other_audio = read_manifest(manifests.dev).utterances[3].audio
    changed_clip = replace(manifest.utterances[1], audio=other_audio)
    evaluate(router, Manifest([changed_clip]), tmp_path, stock=False)
    assert len(decoded_chunks) == 3


def test_evaluate_stock_matches_the_library_and_is_cached(router, manifests, tmp_path, monkeypatch):
    clip = read_manifest(manifests.test).utterances[0]
    results = evaluate(router, Manifest([clip]), tmp_path, **MINIMAL_SYSTEMS)
    model = load_whisper(TINY_WHISPER)
    expected = whisper.transcribe(model, clip.load_audio(), language="en", fp16=False)
    [record] = read_utterance_records(tmp_path)
    assert record["systems"]["stock"]["text"] == expected["text"].strip()
    assert "opensmile - stock" in results.groups["child"].contrasts
    monkeypatch.setattr(router.models.engine, "transcribe_stock", None)
    assert evaluate(router, Manifest([clip]), tmp_path, **MINIMAL_SYSTEMS) == results


def test_evaluate_unreadable_file_and_row_without_text_are_reported(router, manifests, tmp_path):
    child_clip, adult_clip = read_manifest(manifests.test).utterances
    (tmp_path / "bad.wav").write_text("no sound")
    clips = [
        replace(child_clip, audio=tmp_path / "bad.wav"),
        replace(child_clip, text=None),
        replace(adult_clip, language=None),
    ]
    results = evaluate(router, Manifest(clips), tmp_path)
    assert str(tmp_path) not in (tmp_path / "results.json").read_text()
    assert [Path(problem.audio).name for problem in results.problems] == ["bad.wav"]
    assert results.clips_without_text == 1
    assert results.groups["child"] is None
    assert results.groups["adult"].automatic["opensmile"].wer == 0
    assert results.classifiers["opensmile"].speakers.uar == 100


def test_evaluate_conversation_is_routed_turn_by_turn(router, tmp_path):
    clip = write_conversation(tmp_path, "adult", "child", "adult")
    evaluate(router, Manifest([clip]), tmp_path, stock=False, **MINIMAL_SYSTEMS)
    [record] = read_utterance_records(tmp_path)
    transcript = router.transcribe(clip.audio, language="en")
    assert len(transcript.turns) == 3
    assert record["systems"]["opensmile"]["text"] == transcript.text


def test_evaluate_pool_speakers_routes_short_clip_with_its_speaker(router, manifests, tmp_path):
    child_clip = read_manifest(manifests.test).utterances[0]
    word_clip = replace(child_clip, audio=write_single_word(tmp_path), text="our")
    manifest = Manifest([child_clip, word_clip])

    def count_routes(**options):
        results = evaluate(router, manifest, tmp_path, every_classifier=False, **options)
        return results.groups["child"].automatic["opensmile"].routes

    assert count_routes(pool_speakers=False) == {"child": 1, "baseline": 1}
    assert count_routes(pool_speakers=True) == {"child": 2}
    for path in tmp_path.glob("*.*"):
        if path.suffix != ".wav":
            assert str(tmp_path) not in path.read_text()


def test_evaluate_training_speaker_or_file_is_refused_unless_allowed(router, manifests, tmp_path):
    training_clip = read_manifest(manifests.train).utterances[0]
    test_clip = read_manifest(manifests.test).utterances[0]
    leaked_clips = [
        replace(training_clip, speaker="renamed"),
        replace(test_clip, speaker=training_clip.speaker),
    ]
    for clip in leaked_clips:
        with pytest.raises(ManifestError, match=r"trained on 1 of these.*--allow-seen"):
            evaluate(router, Manifest([clip]), tmp_path)
    results = evaluate(router, Manifest([training_clip]), tmp_path, allow_seen=True, matrix=False)
    assert "flatter" in str(results)


def test_evaluate_matrix_forces_only_named_routes(router, manifests, tmp_path):
    manifest = Manifest(read_manifest(manifests.test).utterances[:1])
    results = evaluate(router, manifest, tmp_path, matrix=["Baseline"], stock=False)
    assert not results.groups["all"].others
    results = evaluate(router, manifest, tmp_path, matrix=["Child"], stock=False)
    assert list(results.groups["all"].others) == ["forced-child"]
    with pytest.raises(BundleError, match="no route 'kid'"):
        evaluate(router, manifest, tmp_path, matrix=["kid"])


@pytest.fixture
def sentences_by_group(request):
    """Return one sentence of each group. Their words differ only if the corpora are available."""
    groups = ["child", "adult", "elderly"]
    if not CORPORA_DIRECTORY.is_dir():
        return {group: make_speech(group, 50) for group in groups}
    dev = request.getfixturevalue("splits")["dev"]
    sentences = {}
    for group in groups:
        [clip] = sample_evenly([clip for clip in dev if clip.group == group], 1)
        sentences[group] = clip.load_audio()
    return sentences


@pytest.mark.slow
def test_evaluate_base_bundle_agrees_with_transcribe_decide_and_wrap(
    base_router, sentences_by_group, tmp_path
):
    sentences = [*sentences_by_group.values(), make_speech("adult")]
    long_recording = np.concatenate([np.pad(samples, (0, 4 * 16000)) for samples in sentences])
    assert len(long_recording) > 30 * 16000
    clips = []
    recordings = [*sentences_by_group.items(), ("adult", long_recording)]
    for index, (group, samples) in enumerate(recordings):
        path = tmp_path / f"{index}.wav"
        soundfile.write(path, samples, 16000)
        clips.append(Utterance(str(index), path, SAMPLE_TEXT, group=group))
    evaluate(base_router, Manifest(clips), tmp_path, **MINIMAL_SYSTEMS)

    def transcribe_child(audio, language=None):
        return "child"

    setattr(transcribe_child, ROUTE_ATTRIBUTE, base_router.bundle.settings.group_routes["child"])
    wrapped = agerouter.wrap(
        lambda audio, language=None: "baseline", child=transcribe_child, bundle="base"
    )
    for clip, record in zip(clips, read_utterance_records(tmp_path), strict=True):
        transcript = base_router.transcribe(clip.audio)
        system_output = record["systems"][base_router.classifier]
        assert system_output["text"] == transcript.text
        assert system_output["route"] == transcript.decision.route
        assert base_router.decide(clip.audio) == transcript.decision
        assert wrapped(clip.audio) == get_serving_route(transcript.decision.route)


def test_evaluate_one_expected_group_routes_short_clip_as_transcribe_does(
    enabled_route_bundle, tmp_path
):
    router = agerouter.load(enabled_route_bundle, groups="child")
    clip = Utterance("word", write_single_word(tmp_path), "our", group="child", language="en")
    results = evaluate(router, Manifest([clip]), tmp_path, every_classifier=False)
    assert results.groups["child"].automatic["opensmile"].routes == {"child": 1}
    assert router.transcribe(clip.audio, language="en").decision.route == "child"


def test_evaluate_decoding_options_are_applied_and_recorded(base_router, tmp_path):
    clip = Utterance("sample", SAMPLE_PATH, SAMPLE_TEXT, group="adult", language="en")
    manifest = Manifest([clip])
    cases = [({}, {"short": 1, "full": 0}), ({"beam_size": 2}, {"short": 0, "full": 1})]
    for options, expected_windows in cases:
        results = evaluate(base_router, manifest, tmp_path, **MINIMAL_SYSTEMS, **options)
        assert results.decoding["beam_size"] == options.get("beam_size")
        assert results.decoding["windows"][base_router.classifier] == expected_windows
        assert results.decoding["windows"]["baseline"] == {"short": 0, "full": 1}
    with pytest.raises(agerouter.AgeRouterError, match="the options are task, temperature"):
        evaluate(base_router, manifest, tmp_path, beams=2)
