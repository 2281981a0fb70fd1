"""Each command's output, exit status, errors and imports."""

import json
import re
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
import soundfile
import torch
import typer
from audio_factories import (
    SAMPLE_PATH,
    SAMPLE_TEXT,
    TINY_WHISPER,
    make_conversation,
    make_speech,
    needs_safe_torch_load,
    write_corpus,
)
from huggingface_hub import constants

from agerouter.bundle.store import Bundle
from agerouter.cli import app
from agerouter.engines.base import LocalRecognizer
from agerouter.experiments.benchmarks.registry import BENCHMARKS
from agerouter.experiments.checks.registry import CHECKS
from agerouter.formats import registry as format_registry


@pytest.fixture
def transcribe_english(cli, enabled_route_bundle):
    """Return a function that transcribes one file with some options, and returns its record."""

    def transcribe_file(*options, audio=SAMPLE_PATH, bundle=enabled_route_bundle):
        result = cli(
            "transcribe", audio, "--model", bundle, "--language", "en", "--jsonl", *options
        )
        [record] = result.records
        return record

    return transcribe_file


@pytest.fixture
def two_sentence_path(tmp_path):
    """Return a recording of an adult's two sentences, with 3 s of silence after each."""
    samples, _ = make_conversation("adult", "adult", pause=3)
    path = tmp_path / "talk.wav"
    soundfile.write(path, samples, 16000)
    return path


def list_imported_modules(*arguments):
    """Run a command in a new process, and return the names of the modules that it imports."""
    command = [sys.executable, "-X", "importtime", "-m", "agerouter", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in process.stderr.splitlines()}


def get_parameter_help(command_name, parameter_name):
    command = typer.main.get_command(app).commands[command_name]
    return next(parameter.help for parameter in command.params if parameter.name == parameter_name)


def test_transcribe_unreadable_file_continues_batch(cli, tmp_path):
    missing_path = tmp_path / "absent.wav"
    result = cli("transcribe", missing_path, SAMPLE_PATH, "--bundle", "base", "--jsonl")
    error_record, record = result.records
    assert result.status == 1
    assert set(error_record) == {"audio", "error"}
    assert error_record["audio"] == str(missing_path)
    assert record["audio"] == str(SAMPLE_PATH)
    assert record["text"] == SAMPLE_TEXT
    assert record["language"] == "en"
    assert record["group"] == "adult"
    assert set(record["probabilities"]) == {"child", "adult", "elderly"}
    assert set(record["segments"][0]) >= {"start", "end", "text", "route"}


def test_transcribe_prints_text_to_stdout_and_decision_to_stderr(cli, trained_bundle):
    options = ["--bundle", trained_bundle, "--route", "child", "--language", "en"]
    result = cli("transcribe", SAMPLE_PATH, *options)
    assert result.status == 0
    assert result.out == f"{SAMPLE_TEXT}\n"
    assert "as asked: using the child model" in result.err


def test_train_classifier_two_groups_creates_usable_bundle(cli, tmp_path):
    train_path = write_corpus(tmp_path, "train.jsonl", range(4), ["child", "adult"])
    dev_path = write_corpus(tmp_path, "dev.jsonl", range(10, 12), ["child", "adult"])
    bundle = tmp_path / "new"
    result = cli("train", "classifier", train_path, "--dev", dev_path, "-o", bundle)
    assert result.status == 0
    assert result.out.count("e-0") == 20  # the values of C
    [record] = cli("classify", tmp_path / "child-10.wav", "--bundle", bundle, "--jsonl").records
    assert record["group"] == "child"
    assert record["route"] == "baseline"
    assert set(record["probabilities"]) == {"child", "adult"}


@pytest.mark.slow
def test_train_adapter_without_language_uses_detected_language(cli, tmp_path):
    train_path = write_corpus(tmp_path, "train.jsonl", [0], ["elderly"])
    dev_path = write_corpus(tmp_path, "dev.jsonl", [1], ["elderly"])
    for path in (train_path, dev_path):
        path.write_text(path.read_text().replace(', "language": "en"', ""))
    bundle = tmp_path / "new"
    options = ["--route", "elderly", "--base-model", TINY_WHISPER, "--epochs", 1, "--rank", 1]
    result = cli("train", "adapter", train_path, "--dev", dev_path, "-o", bundle, *options)
    assert result.status == 0
    route = Bundle.open(bundle).settings.routes_by_name["elderly"]
    assert route.languages == ["en"]
    assert route.enabled is False
    assert "Switched off" in result.out
    assert "adult (" in cli("classify", SAMPLE_PATH, "--bundle", bundle).out


def test_evaluate_prints_and_stores_results(cli, enabled_route_bundle, manifests, tmp_path):
    options = ["--bundle", enabled_route_bundle, "--beam_size", 2, "--no-matrix"]
    result = cli("evaluate", manifests.test, "-o", tmp_path, *options)
    assert result.status == 0
    for heading in ("Baseline", "Oracle", "Automatic", "UAR"):
        assert heading in result.out
    stored_results = json.loads((tmp_path / "results.json").read_text())
    assert stored_results["groups"]["child"]["clips"] == 1
    assert stored_results["decoding"]["beam_size"] == 2


def test_version_prints_package_version(cli):
    result = cli("--version")
    assert result.status == 0
    assert result.out == f"agerouter {version('agerouter')}\n"


def test_inspect_reports_each_row_and_error(cli, tmp_path):
    manifest_path = tmp_path / "m.csv"
    manifest_path.write_text(f"audio,text,speaker,age\ngone.wav,,,\n{SAMPLE_PATH},Hi,007,7\n")
    result = cli("inspect", manifest_path, "--jsonl")
    error_record, record = result.records
    assert result.status == 1
    assert set(error_record) == {"audio", "error"}
    assert record["speaker"] == "007"
    assert record["age"] == 7
    assert record["group"] == "child"
    assert record["text"] == "Hi"
    assert "m.csv:2" in cli("inspect", manifest_path).err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("transcribe {sample} --bundle nowhere", "nowhere: no bundle here"),
        ("transcribe {sample} --route chlid", "choose from baseline, child"),
        ("transcribe {sample} --language klingon", "no language 'klingon'"),
        ("transcribe {sample} --device gpu", "choose from auto, cpu, cuda"),
        (f"transcribe {{sample}} --device cuda:{torch.cuda.device_count()}", "--device cpu"),
        ("classify {sample} --classifier magic", "it has: "),
        ("classify {sample} --groups adult,kids", "unknown age group 'kids'"),
        ("classify {sample} --age old", "cannot read the age 'old'"),
        ("transcribe {sample} --age 7 --route child", "give one"),
        ("transcribe {sample} --rttm {dev}", "dev.jsonl:1: cannot read"),
        ("transcribe {sample} --channels --same-speaker", "exclude each other"),
        ("train classifier {train} --dev {dev} -o {out} --classifier x", "egemaps, encoder"),
        ("run {out} --corpora {out} -o {out}", "recipe.toml"),
        ("transcribe {sample} --language yue", "has no language 'yue'"),
        ("transcribe {sample} -f doc", "choose from txt"),
        ("transcribe {sample} --temperature 3", "temperature = 3"),
        ("transcribe {sample} --skip_existing", "give --output_dir"),
        ("transcribe {sample} --clip_timestamps 3,1", "cannot read clip_timestamps"),
        ("export --format onnx -o {out}", "choose from ctranslate2"),
        ("export --format openai -o {sample}", "already holds"),
        ("benchmark {test} everything", "choose from speed"),
        ("check {out} everything", "no check 'everything'; choose from"),
        ("inspect {out}/absent.csv", "absent.csv: No such file"),
        ("evaluate {dev} -o {sample}", "check the path"),
        ("train classifier {train} --dev {train} -o {out}", "share 18 speaker"),
        ("train classifier {train} --dev {test} -o {out}", "dev set has no elderly"),
        ("train classifier {train} --dev {dev} -o {out} --age-limits 20 18 60", "must rise"),
        ("train adapter {train} --dev {train} -o {out} --route child", "share 18 speaker"),
        ("train adapter {train} --dev {test} -o {out} --route elderly", "dev set has no elderly"),
        ("train adapter {train} --dev {dev} -o {out} --route child --epochs 0", "epochs = 0"),
    ],
)
def test_main_invalid_arguments_print_one_error_line(cli, manifests, tmp_path, command, message):
    paths = vars(manifests) | {"sample": SAMPLE_PATH, "out": tmp_path}
    result = cli(*(word.format(**paths) for word in command.split()))
    [error_line] = result.err.splitlines()
    assert result.status == 1
    assert result.out == ""
    assert message in error_line


def test_classify_same_speaker_routes_short_clip_by_subsequent_clip(
    cli, enabled_route_bundle, tmp_path
):
    soundfile.write(tmp_path / "word.wav", make_speech("child")[2000:8000], 16000)
    soundfile.write(tmp_path / "sentence.wav", make_speech("child", 30), 16000)
    command = ["classify", tmp_path / "word.wav", tmp_path / "sentence.wav", "--jsonl"]
    command += ["--bundle", enabled_route_bundle]
    separate_records = cli(*command).records
    assert [record["route"] for record in separate_records] == ["baseline", "child"]
    pooled_records = cli(*command, "--same-speaker").records
    assert [record["route"] for record in pooled_records] == ["child", "child"]


def test_transcribe_rttm_prints_speaker_names(cli, enabled_route_bundle, tmp_path):
    rttm_path = tmp_path / "t.rttm"
    rttm_path.write_text("SPEAKER sample 1 0 4.5 <NA> <NA> 007 <NA> <NA>\n")
    result = cli("transcribe", SAMPLE_PATH, "--rttm", rttm_path, "--bundle", enabled_route_bundle)
    assert result.out == f"007: {SAMPLE_TEXT}\n"


def test_transcribe_rttm_with_slice_shifts_turns(cli, enabled_route_bundle, tmp_path):
    samples, (_, pupil_start, teacher_start) = make_conversation("adult", "child", "adult")
    soundfile.write(tmp_path / "talk.wav", samples, 16000)
    pupil_duration = teacher_start - pupil_start
    (tmp_path / "t.rttm").write_text(
        f"SPEAKER talk 1 0 {pupil_start} <NA> <NA> before <NA> <NA>\n"
        f"SPEAKER talk 1 {pupil_start} {pupil_duration} <NA> <NA> pupil <NA> <NA>\n"
        f"SPEAKER talk 1 {teacher_start} 4.5 <NA> <NA> teacher <NA> <NA>\n"
    )
    (tmp_path / "m.csv").write_text(f"audio,start,language\ntalk.wav,{pupil_start},en\n")
    options = ["--rttm", tmp_path / "t.rttm", "--bundle", enabled_route_bundle, "--jsonl"]
    [record] = cli("transcribe", tmp_path / "m.csv", *options).records
    segments = record["segments"]
    assert [segment["speaker"] for segment in segments] == ["pupil", "teacher"]
    assert [segment["route"] for segment in segments] == ["child", "baseline"]
    assert segments[1]["start"] == pytest.approx(pupil_duration, abs=0.5)


def test_transcribe_channels_with_slice_routes_each_channel(cli, enabled_route_bundle, tmp_path):
    stereo_samples = np.zeros((16000 * 15, 2), np.float32)
    for start_seconds, channel, group in ((0, 1, "elderly"), (6, 0, "adult"), (7, 1, "child")):
        speech = make_speech(group, 40)
        start_index = 16000 * start_seconds
        stereo_samples[start_index : start_index + len(speech), channel] = speech
    soundfile.write(tmp_path / "call.wav", stereo_samples, 16000)
    (tmp_path / "m.csv").write_text("audio,start,end,language\ncall.wav,6,12,en\n")
    options = ["--channels", "--bundle", enabled_route_bundle, "--jsonl"]
    [record] = cli("transcribe", tmp_path / "m.csv", *options).records
    assert [segment["channel"] for segment in record["segments"]] == [0, 1]
    assert [segment["route"] for segment in record["segments"]] == ["baseline", "child"]


def test_transcribe_row_in_unsupported_language_continues_batch(
    cli, enabled_route_bundle, tmp_path
):
    soundfile.write(tmp_path / "other.wav", make_speech("adult"), 16000)
    (tmp_path / "m.csv").write_text(f"audio,language\nother.wav,yue\n{SAMPLE_PATH},en\n")
    result = cli("transcribe", tmp_path / "m.csv", "--bundle", enabled_route_bundle, "--jsonl")
    error_record, record = result.records
    assert "no language 'yue'" in error_record["error"]
    assert record["text"] == SAMPLE_TEXT


def test_evaluate_encoder_classifier_does_not_import_opensmile(trained_bundle, manifests, tmp_path):
    options = ["-o", tmp_path, "--bundle", trained_bundle, "--classifier", "encoder"]
    modules = list_imported_modules("evaluate", manifests.test, *options)
    assert "torch" in modules
    assert "opensmile" not in modules


def test_help_imports_no_large_library():
    modules = list_imported_modules("--help")
    assert "typer" in modules
    assert modules & {"numpy", "torch", "opensmile", "whisper"} == set()


@pytest.mark.parametrize(
    ("command_name", "registry"), [("check", CHECKS), ("benchmark", BENCHMARKS)]
)
def test_help_lists_every_registered_experiment(command_name, registry):
    help_words = re.findall(r"\w+", get_parameter_help(command_name, "names"))
    assert set(registry) - set(help_words) == set()


def test_transcribe_unknown_format_lists_registered_formats(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(format_registry, "list_output_formats", lambda: ("toyformat",))
    result = cli("transcribe", SAMPLE_PATH, "-f", "unknown", "-o", tmp_path)
    assert "choose from toyformat, all" in result.err


def test_transcribe_clip_timestamps_keeps_recording_times(transcribe_english, two_sentence_path):
    [segment] = transcribe_english("--clip_timestamps", "6", audio=two_sentence_path)["segments"]
    assert segment["text"] == SAMPLE_TEXT
    assert segment["start"] > 6


def test_transcribe_suppress_tokens_removes_token(transcribe_english):
    assert "." not in transcribe_english("--suppress_tokens", "-1,13")["text"]


def test_transcribe_patience_and_length_penalty_return_text(transcribe_english):
    assert transcribe_english("--patience", 2, "--length_penalty", 0.6)["text"] == SAMPLE_TEXT


def test_transcribe_compression_ratio_threshold_raises_temperature(transcribe_english):
    options = ["--compression_ratio_threshold", 0.1, "--temperature_increment_on_fallback", 0.7]
    assert transcribe_english(*options)["segments"][0]["temperature"] == 0.7


def test_transcribe_hallucination_silence_threshold_enables_word_times(transcribe_english):
    assert transcribe_english("--hallucination_silence_threshold", 2)["segments"][0]["words"]


def test_transcribe_no_speech_threshold_applies_to_short_clip(transcribe_english):
    # The bundle `base` would otherwise decode this clip in a short window.
    options = ["--no_speech_threshold", 0, "--logprob_threshold", 0]
    assert transcribe_english(*options, bundle="base")["text"] == ""


@pytest.mark.parametrize(
    ("carry_initial_prompt", "expected_prompts"),
    [(True, ["Pets.", "Pets."]), (False, ["Pets.", ""])],
)
def test_transcribe_carry_initial_prompt_selects_prompted_chunks(
    transcribe_english, two_sentence_path, monkeypatch, carry_initial_prompt, expected_prompts
):
    prompts = []
    transcribe_chunks = LocalRecognizer.transcribe_chunks

    def record_prompts(recognizer, chunks, decoding):
        prompts.extend([decoding.prompt] * len(chunks))
        return transcribe_chunks(recognizer, chunks, decoding)

    monkeypatch.setattr(LocalRecognizer, "transcribe_chunks", record_prompts)
    options = ["--initial_prompt", "Pets.", "--carry_initial_prompt", carry_initial_prompt]
    transcribe_english(*options, audio=two_sentence_path)
    assert prompts == expected_prompts


@needs_safe_torch_load
def test_transcribe_model_dir_uses_whisper_checkpoint(
    cli, export_tiny_route, tmp_path, monkeypatch
):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)  # restored afterwards
    (tmp_path / "small.pt").symlink_to(export_tiny_route("baseline", "openai"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    options = ["--model", "small", "--model_dir", tmp_path, "--route", "baseline"]
    assert cli("transcribe", SAMPLE_PATH, *options, "--language", "en").out == f"{SAMPLE_TEXT}\n"
    assert str(tmp_path) == constants.HF_HUB_CACHE
    assert [path.name for path in tmp_path.iterdir()] == ["small.pt"]
