"""Adaptation to a synthetic speaker whose word "purple" whisper-tiny recognises as "yellow"."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from audio_factories import SAMPLE_TEXT, make_speech

import agerouter
from agerouter.audio.samples import get_duration
from agerouter.bundle.store import Bundle
from agerouter.bundle.training_data import TrainingDataHashes
from agerouter.corpus import Utterance, read_manifest
from agerouter.engines.whisper.engine import WhisperEngine
from agerouter.errors import BundleError
from agerouter.experiments.checks.adaptation import write_recordings
from agerouter.pipeline.policy import RoutingPolicy
from agerouter.training import adapt, adapt_routes, adapt_splits
from agerouter.training.adapt import AdaptationOptions, adapt_bundle, require_replaceable_output
from agerouter.training.adapt_splits import HoldoutUnit, identify_recording, split_holdout
from agerouter.training.alignment import AlignedUtterance
from agerouter.training.pseudo_labels import Labeler, select_language_rows
from agerouter.training.recordings import split_long_utterances
from agerouter.training.speaker_verification import SpeakerVerifier, fit_verification_probe
from agerouter.training.trainer import Trainer
from agerouter.types.age import CLASSES, AgeGroup
from agerouter.types.decision import SpeakerScores

TARGET_TEXT = SAMPLE_TEXT.replace("yellow", "purple")
SENTENCE_COUNT = 18


def write_recording(directory, sentence_count, transcript_format="srt", text=TARGET_TEXT):
    """Write one recording of a child who repeats the sample sentence, and return `directory`."""
    samples_by_clip = {}
    for seed in range(sentence_count):
        clip = Utterance(str(seed), Path(), text)
        samples_by_clip[clip] = np.pad(make_speech("child", seed), (0, 36000))
    write_recordings(directory, [samples_by_clip], transcript_format)
    return directory


@pytest.fixture(scope="module", autouse=True)
def _scale_down_adaptation():
    """Let one minute of speech suffice instead of twenty."""
    build_lora_config = adapt_routes.build_lora_config

    def build_fast_lora_config(engine, minutes):
        overrides = {"rank": 4, "learning_rate": 4e-3}
        return build_lora_config(engine, minutes).model_copy(update=overrides)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(adapt, "MIN_TRAINING_MINUTES", 0.4)
        patch.setattr(adapt_splits, "MAX_TEST_UTTERANCE_SECONDS", 3.0)
        patch.setattr(adapt_routes, "build_lora_config", build_fast_lora_config)
        yield


@pytest.fixture(scope="module")
def adaptation(enabled_route_bundle, tmp_path_factory):
    """Run an adaptation that is interrupted in its third training step, and then resume it."""
    directory = tmp_path_factory.mktemp("adapt")
    recordings_directory = write_recording(directory / "calls", SENTENCE_COUNT)
    rows = read_manifest(recordings_directory).utterances
    options = AdaptationOptions(directory / "mine", str(enabled_route_bundle), AgeGroup.CHILD)
    train_step = Trainer.train_step
    started_steps = []

    def interrupt_third_step(self, compute_losses):
        started_steps.append(self.step)
        if len(started_steps) == 3:
            raise KeyboardInterrupt
        return train_step(self, compute_losses)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train_step", interrupt_third_step)
        with pytest.raises(KeyboardInterrupt):
            adapt_bundle(rows, options)
        assert not options.output_directory.exists()
        [group_result] = adapt_bundle(rows, options).group_results
    return SimpleNamespace(
        recordings_directory=recordings_directory,
        bundle_directory=options.output_directory,
        group_result=group_result,
        started_steps=started_steps,
    )


@pytest.mark.slow
def test_adapt_bundle_after_interruption_resumes_and_lowers_wer(adaptation):
    result = adaptation.group_result
    assert result.is_accepted
    assert result.test_result.wer == 0
    assert result.test_result.baseline_wer > 8
    assert "of the same speakers" in result.test_description
    assert adaptation.started_steps[:5] == [0, 1, 2, 2, 3]


@pytest.mark.slow
def test_adapt_bundle_accepted_route_is_trained_on_held_out_speech_too(adaptation):
    route = Bundle.open(adaptation.bundle_directory).settings.group_routes[AgeGroup.CHILD]
    assert list(route.trained_on.values()) == [SENTENCE_COUNT]


@pytest.mark.slow
def test_adapt_bundle_changes_only_the_enrolled_voice(adaptation, router):
    adapted_router = agerouter.load(adaptation.bundle_directory)
    child_speech = make_speech("child", 90)
    transcript = adapted_router.transcribe(child_speech, language="en")
    assert transcript.text == TARGET_TEXT
    assert transcript.decision.route == "child"
    assert router.transcribe(make_speech("adult")).text == SAMPLE_TEXT
    assert adapted_router.transcribe(make_speech("adult")).text == SAMPLE_TEXT
    unenrolled = adapted_router.transcribe(child_speech, route="other-child", language="en")
    assert unenrolled.text == SAMPLE_TEXT
    assert adapted_router.bundle.settings.classifiers == router.bundle.settings.classifiers


@pytest.mark.slow
def test_adapt_bundle_stores_no_text_or_path(adaptation):
    content = b"".join(path.read_bytes() for path in adaptation.bundle_directory.iterdir())
    assert b"purple" not in content
    assert bytes(adaptation.recordings_directory.parent) not in content
    assert b"0.flac" not in content


@pytest.mark.slow
def test_evaluate_adapted_bundle_refuses_its_training_recordings(adaptation, cli, tmp_path):
    options = ["--bundle", adaptation.bundle_directory, "-o", tmp_path]
    result = cli("evaluate", adaptation.recordings_directory, *options)
    assert result.status == 1
    assert "was trained on" in result.err


@pytest.mark.slow
def test_export_adapted_bundle_succeeds(adaptation, cli, tmp_path):
    options = ["--bundle", adaptation.bundle_directory, "--format", "openai"]
    assert cli("export", *options, "-o", tmp_path / "out").status == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("predicted_group", "verification_score", "expected_group", "expected_route"),
    [
        ("child", 0.1, "child", "other-child"),
        ("adult", 0.9, "child", "child"),
        ("adult", 0.1, "adult", "baseline"),
        ("elderly", 0.9, "elderly", "baseline"),
    ],
)
def test_select_route_adapted_bundle_follows_the_verifier(
    adaptation, predicted_group, verification_score, expected_group, expected_route
):
    settings = Bundle.open(adaptation.bundle_directory).settings
    settings.group_routes["child"].verifiers[0].heard_as = ["adult"]
    probabilities = {group: 0.98 if group == predicted_group else 0.01 for group in CLASSES}
    scores = SpeakerScores(probabilities, 4.0, {AgeGroup.CHILD: verification_score})
    decision = RoutingPolicy(settings).select_route(scores)
    assert decision.group == expected_group
    assert decision.route == expected_route


@pytest.mark.slow
def test_wrap_adapted_router_uses_the_new_route(adaptation, export_tiny_route):
    import whisper

    host = whisper.load_model(export_tiny_route("baseline", "openai"), "cpu")
    wrapped = agerouter.wrap(host, child=agerouter.load(adaptation.bundle_directory))
    result = wrapped.transcribe(make_speech("child", 91), language="en")
    assert result["text"].strip() == TARGET_TEXT


@pytest.mark.slow
def test_adapt_bundle_output_from_other_recordings_is_refused(adaptation, tmp_path):
    rows = read_manifest(write_recording(tmp_path / "other", 2)).utterances
    with pytest.raises(BundleError, match=r"made from other recordings.*--bundle"):
        adapt_bundle(rows, AdaptationOptions(adaptation.bundle_directory, "tiny"))


@pytest.mark.slow
@pytest.mark.parametrize("has_new_hashes", [False, True])
def test_adapt_bundle_output_with_cleared_hashes_is_refused(
    adaptation, enabled_route_bundle, tmp_path, has_new_hashes
):
    rows = read_manifest(write_recording(tmp_path / "other", 2)).utterances
    bundle = Bundle.open(adaptation.bundle_directory).copy(tmp_path / "shared")
    bundle.settings.seen = None
    if has_new_hashes:
        recordings = map(identify_recording, rows)
        bundle.training_data_hashes |= TrainingDataHashes.from_utterances(recordings, [])
    bundle.save()
    with pytest.raises(BundleError, match=r"from other recordings.*--bundle"):
        adapt_bundle(rows, AdaptationOptions(bundle.directory, str(enabled_route_bundle)))


@pytest.mark.slow
def test_require_replaceable_output_same_recordings_or_same_bundle_passes(
    adaptation, enabled_route_bundle
):
    rows = read_manifest(adaptation.recordings_directory).utterances
    output_directory = adaptation.bundle_directory
    require_replaceable_output(output_directory, Bundle.open(enabled_route_bundle), rows)
    require_replaceable_output(output_directory, Bundle.open(output_directory), [])


def test_adapt_too_little_speech_reports_required_minutes(cli, enabled_route_bundle, tmp_path):
    recordings_directory = write_recording(tmp_path / "in", 2)
    output_directory = tmp_path / "out"
    options = ["-o", output_directory, "--bundle", enabled_route_bundle]
    result = cli("adapt", recordings_directory, *options)
    assert result.status == 1
    assert not output_directory.exists()
    assert "too little speech: 0.1 minutes" in result.err
    assert "about 20 minutes" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("has_teacher", [False, True])
def test_adapt_pseudo_labels_without_gain_report_no_wer_and_keep_bundle(
    cli, enabled_route_bundle, tmp_path, monkeypatch, has_teacher
):
    """Without a teacher, the model labels its own training set and another labels the test set."""
    other_bundle = str(enabled_route_bundle)
    teacher_bundle = other_bundle if has_teacher else None
    monkeypatch.setattr(WhisperEngine, "get_teacher_bundle", lambda *_: teacher_bundle)
    monkeypatch.setattr(WhisperEngine, "get_reference_bundle", lambda *_: other_bundle)
    monkeypatch.setattr(adapt_routes, "MAX_EPOCHS", 1)
    options = ["-o", tmp_path / "out", "--bundle", enabled_route_bundle, "--group", 8]
    result = cli("adapt", write_recording(tmp_path / "in", 8, "none"), *options)
    report = " ".join(result.out.split())
    assert result.status == 0
    assert "model-labelled" in report
    assert "WER" not in report
    assert "it is not kept" in report
    assert ("and the test by" in report) == (not has_teacher)
    assert Bundle.open(tmp_path / "out").settings == Bundle.open(enabled_route_bundle).settings


def test_label_recordings_local_teacher_is_named_without_its_path(
    router, enabled_route_bundle, tmp_path
):
    rows = read_manifest(write_recording(tmp_path / "in", 1, "none")).utterances
    labeler = Labeler(str(enabled_route_bundle), "cpu", [])
    labels = labeler.label_recordings(router, select_language_rows(router, rows, "en"), 1)
    assert labels.teacher == "bundle"


def test_split_long_utterances_long_recording_gives_one_clip_per_sentence(tmp_path):
    rows = read_manifest(write_recording(tmp_path / "in", 7, "txt", SAMPLE_TEXT)).utterances
    rows = [replace(row, language="en") for row in rows]
    clips = split_long_utterances(Bundle.open("tiny"), None, "cpu", rows, [])
    assert [clip.text for clip in clips] == [SAMPLE_TEXT] * 7
    assert max(get_duration(clip.load_audio()) for clip in clips) < 5


@pytest.mark.parametrize(
    ("file_count", "has_speakers", "expected_unit"),
    [
        (12, True, HoldoutUnit.SPEAKER),
        (12, False, HoldoutUnit.RECORDING),
        (2, True, HoldoutUnit.TIME_BLOCK),
    ],
)
def test_split_holdout_uses_the_largest_available_unit(
    tmp_path, file_count, has_speakers, expected_unit
):
    utterances = []
    for index in range(file_count):
        path = tmp_path / f"{index}.wav"
        soundfile.write(path, np.full(2000, index / 20), 16000)
        speaker = str(index) if has_speakers else None
        for start in range(0, 1800 // file_count, 6):
            clip = Utterance("", path, speaker=speaker, start=start, end=start + 6)
            utterances.append(AlignedUtterance(clip, "", None))
    split = split_holdout(utterances, TrainingDataHashes())
    assert split.unit is expected_unit
    assert 0.15 < len(split.test) / len(utterances) < 0.45
    assert set(split.train) == set(utterances) - set(split.test)
    test_files = {aligned.utterance.audio for aligned in split.test}
    training_files = {aligned.utterance.audio for aligned in split.train}
    assert test_files.isdisjoint(training_files) == (expected_unit is not HoldoutUnit.TIME_BLOCK)


@pytest.mark.parametrize("bundle_name", ["base", "parakeet"])
def test_fit_verification_probe_accepts_enrolled_voice_and_few_impostors(bundle_name):
    cohort = SpeakerVerifier.from_bundle(Bundle.open(bundle_name)).impostor_cohort
    deviations = cohort.std(axis=0)
    noise = np.random.default_rng(0).standard_normal((80, len(deviations)))
    speaker_features = cohort[0] + 0.5 * deviations * noise
    probe, false_accept_percent = fit_verification_probe(
        speaker_features[:60], [0] * 60, cohort[1:]
    )
    assert min(map(probe, speaker_features[60:])) > 0.5
    assert false_accept_percent < 6
