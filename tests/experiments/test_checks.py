import functools
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from audio_factories import TINY_WHISPER
from table_parsing import parse_table_rows
from transcript_factories import make_transcript

import agerouter
from agerouter.audio.vad import find_speech
from agerouter.bundle.routes import Route
from agerouter.bundle.store import Bundle
from agerouter.corpus import read_manifest, write_manifest
from agerouter.experiments.checks import (
    against_stock,
    against_turbo,
    context,
    recognition,
    retraining,
)
from agerouter.experiments.checks.concatenation import join_with_pauses
from agerouter.experiments.checks.degradations import DEGRADATIONS
from agerouter.experiments.checks.speaker_scoring import (
    SCORE_COLUMNS,
    Conversation,
    ReferenceTurn,
    score_conversations,
)
from agerouter.experiments.checks.verbatim import is_sentence_case
from agerouter.training.corpora import FOREIGN_TEXT_COLUMN
from agerouter.types.age import AgeGroup
from agerouter.types.span import SAMPLE_RATE, Span


@pytest.fixture(scope="module")
def load_cached_router():
    """Load each bundle once for all the checks."""
    return functools.cache(agerouter.load)


@pytest.fixture(scope="module")
def run_directory(
    enabled_route_bundle, manifests, demographic_manifests, load_cached_router, tmp_path_factory
):
    """The output of `agerouter run`. Its elderly route is disabled, and only provides settings."""
    directory = tmp_path_factory.mktemp("run")
    bundle = Bundle.open(shutil.copytree(enabled_route_bundle, directory / "bundle"))
    child_route = bundle.settings.group_routes[AgeGroup.CHILD]
    elderly_identity = {"name": "elderly", "groups": Route.create("elderly").groups}
    bundle.settings.put_routes(child_route.model_copy(update=elderly_identity | {"enabled": False}))
    bundle.save()
    paths = {"train": manifests.train, "dev": manifests.dev, "test": demographic_manifests.test}
    for split_name, path in paths.items():
        clips = [
            replace(clip, language="en", corpus="toy") for clip in read_manifest(path).utterances
        ]
        if split_name == "test":
            clips = [
                clip for clip in clips if clip.sex == "female" and clip.group != AgeGroup.ELDERLY
            ]
        write_manifest(directory / f"{split_name}.jsonl", clips)
    router = load_cached_router(directory / "bundle", device="auto")
    agerouter.evaluate(
        router, directory / "test.jsonl", directory / "test", matrix=False, stock=False
    )
    return directory


@pytest.fixture
def run_directory_copy(run_directory, tmp_path):
    return shutil.copytree(run_directory, tmp_path / "run")


@pytest.fixture
def run_check(cli, run_directory, load_cached_router, monkeypatch):
    """Run a check, and return its `report` and its table's `rows`, keyed by their first cell."""
    monkeypatch.setattr(context, "load", load_cached_router)

    def run_named_check(name):
        result = cli("check", run_directory, name, "--clips", 1)
        assert result.status == 0, result.err
        stored_report = (run_directory / "checks" / f"{name}.md").read_text()
        assert stored_report.strip() == result.out.strip()
        assert "whisper-tiny" in result.out
        rows = {row[0]: row[1:] for row in parse_table_rows(result.out)}
        return SimpleNamespace(report=result.out, rows=rows)

    return run_named_check


def test_check_child_recall_by_age_has_column_for_each_classifier(run_check):
    rows = run_check("ages").rows
    assert rows["Corpus"][-4:-1] == ["encoder", "opensmile", "encoder, by speaker"]
    assert rows["toy"] == ["8", "1", "1", *["100.0"] * 4]


def test_check_language_detection_counts_each_corpus(run_check):
    assert run_check("language").rows["toy, English"] == ["2", "100.0", "100.0"]


def test_check_degraded_speech_has_row_for_each_degradation(run_check, monkeypatch):
    degradations = {name: DEGRADATIONS[name] for name in ("rumble", "long pauses")}
    monkeypatch.setattr(against_stock, "DEGRADATIONS", degradations)
    rows = run_check("degraded").rows
    assert rows["Speech"][2:4] == ["Stock", "The bundle"]
    assert rows["rumble, short"][1] == "12"
    assert rows["long pauses, short"][1] == "12"
    assert float(rows["all"][3]) < 30


def test_check_mixed_channels_scores_both_channels(cli, run_directory_copy, sample_audio, tmp_path):
    silence = np.zeros_like(sample_audio)
    channels = np.block([[sample_audio, silence], [silence, sample_audio]])
    call_path = tmp_path / "call.wav"
    soundfile.write(call_path, channels.T, SAMPLE_RATE)
    duration = len(sample_audio) / SAMPLE_RATE
    manifest_path = run_directory_copy / "test.jsonl"
    clip = replace(read_manifest(manifest_path).utterances[0], audio=call_path)
    rows = [
        replace(clip, id="0", channel=0, start=0.0, end=duration),
        replace(clip, id="1", channel=1, start=duration, end=2 * duration),
    ]
    write_manifest(manifest_path, rows)
    report = cli("check", run_directory_copy, "mixed").out
    assert re.search(r"\| toy +\| +1 \| +24 \|", report)


def test_check_other_languages_scores_foreign_text(cli, run_directory_copy):
    manifest_path = run_directory_copy / "test.jsonl"
    clip = read_manifest(manifest_path).utterances[0]
    foreign_clip = replace(clip, text=None, language="de", extra={FOREIGN_TEXT_COLUMN: "Ein Hund"})
    write_manifest(manifest_path, [foreign_clip])
    report = cli("check", run_directory_copy, "multilingual").out
    assert re.search(r"\| de +\| +1 \| +2 \|", report)


@pytest.mark.parametrize("name", [name for name in DEGRADATIONS if name != "clean"])
def test_degradation_same_seed_gives_same_changed_audio(sample_audio, name):
    degraded_audio = DEGRADATIONS[name](sample_audio, np.random.default_rng(0))
    repeated_audio = DEGRADATIONS[name](sample_audio, np.random.default_rng(0))
    np.testing.assert_array_equal(degraded_audio, repeated_audio)
    assert degraded_audio.dtype == np.float32
    assert 0 < np.abs(degraded_audio).max() <= 1
    assert not np.array_equal(degraded_audio, sample_audio)


def test_check_telephone_calls_evaluates_8_khz_audio(run_check, run_directory):
    assert "child" in run_check("calls").report
    assert soundfile.info(run_directory / "calls" / "0.wav").samplerate == 8000


def test_check_classifier_ablations_has_row_for_each_ablation(run_check):
    rows = run_check("classifier").rows
    assert float(rows["As shipped"][0]) > 100 / 3
    assert "No augmentation" in rows


@pytest.mark.parametrize(("name", "row_name"), [("baseline", "short clips"), ("precision", "all")])
def test_run_checks_two_implementations_of_one_model_have_similar_wer(run_check, name, row_name):
    speaker_count, word_count, first_wer, second_wer, _ = run_check(name).rows[row_name]
    assert speaker_count == "2"
    assert word_count == "24"
    assert abs(float(first_wer) - float(second_wer)) < 10


def test_check_verbatim_transcription_splices_word_for_each_route(run_check):
    rows = run_check("verbatim").rows
    assert rows["baseline"][0] == "1"
    assert rows["child"][0] == "1"
    assert rows["child"][3] == "1"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I like tea.", True),
        ("0, 3, 5.", True),
        ("I LIKE TEA.", False),
        ("i do.", False),
        ("I do", False),
    ],
)
def test_is_sentence_case_requires_capital_and_final_punctuation(text, expected):
    assert is_sentence_case(text) == expected


@pytest.mark.slow
def test_check_stock_models_missing_model_is_reported(run_check, monkeypatch, tmp_path):
    monkeypatch.setattr(recognition, "STOCK_MODELS", [str(tmp_path / "missing"), TINY_WHISPER])
    result = run_check("stock")
    assert result.rows["Speech"] == ["Speakers", "Words", "whisper-tiny", "The bundle"]
    assert float(result.rows["adult"][2]) < 20
    assert "no such model" in result.report


@pytest.mark.slow
def test_check_children_against_turbo_caches_rival_texts(run_check, monkeypatch):
    monkeypatch.setattr(against_turbo, "RIVAL_MODEL", "tiny")
    rows = run_check("turbo").rows
    assert rows["Speech"][2:4] == ["Whisper tiny", "The bundle"]
    assert rows["toy"][1] == "12"
    assert float(rows["toy"][2]) < 50
    monkeypatch.setattr(against_turbo, "export_route", lambda *_: pytest.fail("turbo was loaded"))
    assert run_check("turbo").rows == rows


def test_check_cue_times_first_cue_starts_with_speech(run_check):
    assert run_check("cues").rows["adult"] == ["1", "100.0", "0"]


def test_check_long_recordings_scores_against_joined_texts(run_check):
    _, word_count, baseline_wer, _ = run_check("long").rows["toy, adult"]
    assert word_count == "12"
    assert float(baseline_wer) < 20


def test_check_conversations_scores_words_and_turns(run_check):
    rows = run_check("conversations").rows
    scores = dict(zip(rows["Given"], rows["child,adult"], strict=True))
    assert (scores["Recordings"], scores["Right count"]) == ("1", "100.0")
    assert float(scores["Right group"]) > 90
    assert float(scores["DER"]) < 20


def test_score_conversations_counts_wrong_speakers_outside_overlaps():
    transcript = make_transcript("one two", "three four", "five six", "seven eight")
    segments = [
        replace(
            segment,
            speaker=speaker,
            group="adult",
            words=tuple(replace(word, speaker=speaker) for word in segment.words),
        )
        for segment, speaker in zip(transcript.segments, "xxyy", strict=True)
    ]
    transcript = replace(transcript, segments=segments, speakers=dict.fromkeys("xy"))
    turns = [
        ReferenceTurn(Span(0, 1.5), "Ann", "adult", "one two three"),
        ReferenceTurn(Span(1.5, 4), "Bob", "child", "four five six seven eight"),
        ReferenceTurn(Span(3.5, 4), "Ann", "adult", "yes"),
    ]
    values = score_conversations([Conversation(None, turns)], [transcript], "en")
    scores = dict(zip(SCORE_COLUMNS, values, strict=True))
    assert scores["Words"] == 7
    assert scores["Wrong speaker"] == pytest.approx(100 / 7)
    assert scores["Right group"] == pytest.approx(300 / 7)
    assert scores["cpWER"] > scores["WER"] > 0


def test_check_single_speakers_finds_one_in_each_clip(run_check):
    assert run_check("monologues").rows["all"] == ["1", "0.0"]


def test_check_interviewee_groups_reads_whole_files(cli, run_directory_copy):
    path = run_directory_copy / "test.jsonl"
    clips = read_manifest(path).utterances
    write_manifest(path, [replace(clip, extra={"ignore_disfluencies": "true"}) for clip in clips])
    rows = parse_table_rows(cli("check", run_directory_copy, "interviewees").out)
    assert ["child", "1", "100.0", "100.0"] in rows


def test_join_with_pauses_padded_clips_are_spaced_by_their_speech(sample_audio):
    clips = [np.pad(sample_audio, (32_000, 0)), np.pad(sample_audio, 8_000)]
    samples, (first_spans, second_spans) = join_with_pauses(
        clips, (0.4, 0.4), np.random.default_rng(0)
    )
    expected_span = first_spans[0].start, second_spans[-1].end
    assert second_spans[0].start - first_spans[-1].end == pytest.approx(0.4, abs=0.01)
    assert find_speech(samples).span == pytest.approx(expected_span, abs=0.15)


@pytest.mark.slow
def test_check_peak_memory_reports_command_memory(run_check):
    *_, short_recording_row, long_recording_row = run_check("memory").rows.values()
    assert 100 < int(short_recording_row[-1]) < 3000
    assert 100 < int(long_recording_row[-1]) < 3000


def test_run_checks_missing_groups_skips_checks(cli, run_directory_copy):
    for split_name in ("train", "dev", "test"):
        path = run_directory_copy / f"{split_name}.jsonl"
        adult_clips = [clip for clip in read_manifest(path).utterances if clip.group == "adult"]
        write_manifest(path, adult_clips)
    result = cli("check", run_directory_copy, "conversations", "verbatim", "elderly")
    assert result.status == 0
    assert result.out.count("check is skipped") == 3


@pytest.mark.slow
def test_cross_validate_elderly_route_holds_out_every_speaker(run_check, monkeypatch):
    training_speakers_by_fold = []
    finetune_adapter = retraining.finetune_adapter

    def finetune_on_one_clip(engine, target_clips, replay_clips, *other_arguments):
        speakers = {
            clip.speaker for clip in [*target_clips, *replay_clips] if clip.group == "elderly"
        }
        training_speakers_by_fold.append(speakers)
        return finetune_adapter(engine, target_clips[:1], [], *other_arguments)

    monkeypatch.setattr(retraining, "finetune_adapter", finetune_on_one_clip)
    monkeypatch.setattr(retraining, "FOLD_COUNT", 2)
    assert run_check("elderly").rows["all"][:2] == ["9", "108"]
    assert not set.intersection(*training_speakers_by_fold)
    assert len(set.union(*training_speakers_by_fold)) == 9
