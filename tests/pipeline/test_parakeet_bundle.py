"""Every command on a Parakeet with random weights, which tests the mechanics but not accuracy."""

import json
import re
import shutil

import pytest
import torch
from audio_factories import (
    SAMPLE_PATH,
    SAMPLE_TEXT,
    TINY_WHISPER,
    make_conversation,
    make_speech,
    transcribe_samples,
)
from huggingface_hub import constants
from random_models import load_float32_engine
from servers import encode_wav, request_error, request_transcription, start_server
from transformers import ParakeetForTDT

import agerouter
from agerouter.audio import load_audio
from agerouter.pipeline.retries import SLOWED_SPEED


@pytest.fixture(scope="module")
def router(random_parakeet_bundle):
    return agerouter.load(random_parakeet_bundle)


def test_transcribe_english_has_word_times_and_loads_no_whisper(
    random_parakeet_bundle, monkeypatch
):
    monkeypatch.setattr(
        "agerouter.engines.whisper.engine.load_whisper", lambda _: pytest.fail("Whisper was loaded")
    )
    router = agerouter.load(random_parakeet_bundle)
    child_transcript = router.transcribe(SAMPLE_PATH, language="en", age=8)
    adult_transcript = router.transcribe(SAMPLE_PATH, language="en", age=31)
    assert child_transcript.decision.route == "child"
    assert adult_transcript.decision.route == "baseline"
    assert all(segment.words for segment in child_transcript.segments + adult_transcript.segments)
    assert child_transcript.segments[0].avg_logprob != adult_transcript.segments[0].avg_logprob
    assert sum(router.decide(SAMPLE_PATH, language="en").probabilities.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("language", "task", "age", "expected_reason"),
    [("tr", "transcribe", 8, "lacks the language tr"), ("de", "translate", 31, "cannot translate")],
)
def test_transcribe_unsupported_language_or_task_takes_fallback_route(
    router, trained_bundle, language, task, age, expected_reason
):
    samples = make_speech("adult")[:24000]
    options = {"language": language, "task": task, "age": age}
    transcript = router.transcribe(samples, **options)
    assert transcript.text == agerouter.load(trained_bundle).transcribe(samples, **options).text
    assert transcript.decision.route == "whisper"
    assert {segment.route for segment in transcript.segments} == {"whisper"}
    assert f"Parakeet {expected_reason}: using Whisper" in str(transcript.decision)


def test_decide_other_supported_language_returns_baseline(router, sample_audio):
    assert router.decide(sample_audio, language="de", age=8).route == "baseline"
    assert router.decide(sample_audio, language="tr", age=8).route == "whisper"


def test_load_fallback_model_replaces_only_fallback_route(random_parakeet_bundle):
    models = agerouter.load(random_parakeet_bundle, fallback_model="base").models
    assert models.get_recognizer("whisper").engine.source == "openai/whisper-base"
    assert models.language_engine.source == TINY_WHISPER


@pytest.mark.parametrize(
    ("bundle_name", "model", "expected_message"),
    [("parakeet", "enormous", "'enormous' not found"), ("base", "tiny", "takes no fallback model")],
)
def test_transcribe_unusable_fallback_model_fails(cli, bundle_name, model, expected_message):
    result = cli("transcribe", SAMPLE_PATH, "--bundle", bundle_name, "--fallback-model", model)
    assert result.status == 1
    assert expected_message in result.err


def test_transcribe_group_change_does_not_cut_chunk(router, decoded_chunks):
    samples, _ = make_conversation("adult", "child")
    transcript = router.transcribe(samples, language="en")
    assert len(transcript.turns) > 1
    first_attempt, second_attempt = (len(chunk.samples) for chunk in decoded_chunks)
    assert first_attempt == pytest.approx(second_attempt * SLOWED_SPEED, abs=2)


def test_transcribe_named_fallback_route_runs_whisper(router, sample_audio):
    # On random weights the classifier's outputs are arbitrary, and would separate the two phrases.
    assert router.transcribe(sample_audio, route="whisper", num_speakers=1).text == SAMPLE_TEXT


def test_transcribe_ignored_option_keeps_text_and_warns_once(cli, random_parakeet_bundle):
    command = "transcribe", SAMPLE_PATH, SAMPLE_PATH, "--bundle", random_parakeet_bundle
    greedy_result = cli(*command, "--language", "en", "--word_timestamps", "True")
    beam_result = cli(*command, "--language", "en", "--beam_size", 5)
    assert beam_result.status == 0
    assert beam_result.out == greedy_result.out
    assert "only Whisper uses" not in greedy_result.err
    assert beam_result.err.count("only Whisper uses beam_size") == 1


def test_evaluate_and_server_match_transcribe(
    cli, random_parakeet_bundle, router, manifests, tmp_path
):
    options = "--bundle", random_parakeet_bundle, "-o", tmp_path, "--language", "auto"
    assert cli("evaluate", manifests.test, *options).status == 0
    rows = map(json.loads, (tmp_path / "utterances.jsonl").read_text().splitlines())
    with start_server(router) as client:
        for row, name in zip(rows, ("child-20.wav", "adult-20.wav"), strict=True):
            path = manifests.test.with_name(name)
            response = request_transcription(
                client,
                path.read_bytes(),
                response_format="verbose_json",
                timestamp_granularities=["word"],
            )
            expected_text = router.transcribe(path).text
            assert row["systems"]["encoder"]["text"] == expected_text
            assert response.text == expected_text
            assert " ".join(word.word for word in response.words).split() == expected_text.split()
            stock_text = router.models.engine.transcribe_stock(load_audio(path), None)
            assert row["systems"]["stock"]["text"] == stock_text
        content = encode_wav(make_speech("adult")[:24000])
        response = request_transcription(
            client, content, language="tr", response_format="verbose_json"
        )
    assert response.language == "turkish"
    assert response.segments[0].route == "whisper"


def test_export_merges_adapter_and_opens_in_transformers(
    cli, random_parakeet_bundle, router, random_parakeet, sample_audio, tmp_path, monkeypatch
):
    monkeypatch.setattr("agerouter.engines.parakeet.engine.MARK_BOOST", 0.0)
    command = "export", "--bundle", random_parakeet_bundle
    assert cli(*command, "--format", "transformers", "-o", tmp_path).status == 0
    adapter = router.models.get_recognizer("child").adapter
    layer = next(name for name in adapter.layer_names if name.endswith("feed_forward1.linear1"))
    merged_weight = ParakeetForTDT.from_pretrained(tmp_path).get_parameter(f"{layer}.weight")
    stock_weight = ParakeetForTDT.from_pretrained(random_parakeet).get_parameter(f"{layer}.weight")
    expected_change = adapter.weights[f"{layer}.up"] @ adapter.weights[f"{layer}.down"]
    torch.testing.assert_close(merged_weight - stock_weight, expected_change)
    actual = transcribe_samples(load_float32_engine(str(tmp_path)), sample_audio)
    expected = transcribe_samples(load_float32_engine(random_parakeet), sample_audio, adapter)
    assert actual.text == expected.text


def test_export_unsupported_format_fails(cli, random_parakeet_bundle, tmp_path):
    result = cli("export", "--bundle", random_parakeet_bundle, "--format", "openai", "-o", tmp_path)
    assert result.status == 1
    assert "--bundle base" in result.err


def test_transcribe_offline_fails_only_files_that_need_whisper(
    random_parakeet_bundle, cli, tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    languages = {"a.flac": "en", "b.flac": "zh", "c.flac": "zh", "d.flac": "en"}
    for name in languages:
        shutil.copy(SAMPLE_PATH, tmp_path / name)
    rows = "".join(f"{name},{language}\n" for name, language in languages.items())
    (tmp_path / "m.csv").write_text(f"audio,language\n{rows}")
    result = cli("transcribe", tmp_path / "m.csv", "--bundle", random_parakeet_bundle, "--jsonl")
    assert result.status == 1
    assert ["text" in record for record in result.records] == [True, False, False, True]
    error_message = result.records[2]["error"]
    assert re.search(rf"c\.flac: .*could not download {TINY_WHISPER}", error_message)
    assert "--base-model" not in error_message
    with start_server(agerouter.load(random_parakeet_bundle)) as client:
        error = request_error(client, encode_wav(make_speech("adult")), language="zh")
    assert error == (503, "model_unavailable")
