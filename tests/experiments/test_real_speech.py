import itertools
import json
from collections import Counter

import numpy as np
import pytest
from audio_factories import CORPORA_DIRECTORY, REPOSITORY_ROOT, needs_corpora

import agerouter
from agerouter.audio import load_audio
from agerouter.audio.augment import apply_codec
from agerouter.audio.samples import get_duration
from agerouter.audio.segmentation import measure_overlap
from agerouter.audio.vad import find_speech
from agerouter.bundle.routes import RouteRole
from agerouter.corpus.splits import sample_evenly
from agerouter.experiments.clips import interleave_clips
from agerouter.scoring import WordErrors, count_errors
from agerouter.types.span import Span

pytestmark = needs_corpora


def sample_dev_clips(splits, group, corpus, clip_count):
    clips = [
        clip
        for clip in splits["dev"]
        if clip.group == group and clip.corpus == corpus and clip.text
    ]
    return sample_evenly(clips, clip_count)


def test_read_splits_public_corpora_share_no_speaker(splits):
    for first_split, second_split in itertools.combinations(splits.values(), 2):
        first_speakers = {clip.speaker_key for clip in first_split}
        second_speakers = {clip.speaker_key for clip in second_split}
        assert not first_speakers & second_speakers


def test_read_splits_dev_and_test_clips_have_speakers(splits):
    assert all(clip.speaker for clip in splits["dev"] + splits["test"])


def test_read_splits_accent_archive_is_only_in_test(splits):
    assert "accent-archive" not in {clip.corpus for clip in splits["train"] + splits["dev"]}


@pytest.mark.slow
def test_transcribe_children_have_fewer_errors_than_baseline(base_router, splits):
    errors_by_route = {None: WordErrors(), "baseline": WordErrors()}
    for clip in sample_dev_clips(splits, "child", "speechocean762", 14):
        for route in errors_by_route:
            text = base_router.transcribe(clip.audio, language="en", route=route).text
            errors_by_route[route] += count_errors(clip.text, text)
    assert errors_by_route[None].errors < 0.8 * errors_by_route["baseline"].errors


@pytest.mark.parametrize(
    ("group", "corpus", "expected_route"),
    [("child", "speechocean762", "child"), ("adult", "commonvoice", "general")],
)
def test_decide_telephone_audio_selects_group_route(
    base_router, splits, group, corpus, expected_route
):
    clips = sample_dev_clips(splits, group, corpus, 30)
    calls = [apply_codec(load_audio(clip.audio), "ULAW") for clip in clips]
    route_counts = Counter(base_router.decide(call).route for call in calls)
    assert route_counts[expected_route] >= 26


def test_transcribe_conversation_turns_keep_their_groups(base_router, splits):
    child_clips = sample_dev_clips(splits, "child", "speechocean762", 4)
    adult_clips = sample_dev_clips(splits, "adult", "commonvoice", 4)
    recordings = [load_audio(clip.audio) for clip in interleave_clips([child_clips, adult_clips])]
    turns = base_router.transcribe(np.concatenate(recordings), language="en").turns
    offset = 0.0
    total_agreed_seconds = 0.0
    total_speech_seconds = 0.0
    for samples in recordings:
        start, end = find_speech(samples).span
        group = base_router.decide(samples).group
        group_spans = [turn.span for turn in turns if turn.decision.group == group]
        total_agreed_seconds += measure_overlap(group_spans, Span(offset + start, offset + end))
        total_speech_seconds += end - start
        offset += get_duration(samples)
    assert total_agreed_seconds > 0.8 * total_speech_seconds


@pytest.mark.slow
def test_transcribe_all_batched_texts_equal_single_texts(base_router, splits):
    clips = sample_dev_clips(splits, "child", "speechocean762", 12)
    clips += sample_dev_clips(splits, "adult", "commonvoice", 12)
    paths = [clip.audio for clip in clips]
    batched_transcripts = list(base_router.transcribe_all(paths, language="en"))
    assert {transcript.decision.route for transcript in batched_transcripts} == {"child", "general"}
    single_texts = [base_router.transcribe(path, language="en").text for path in paths]
    assert [transcript.text for transcript in batched_transcripts] == single_texts


def test_evaluate_training_speakers_of_shipped_bundle_are_refused(cli, tmp_path):
    training_corpus = CORPORA_DIRECTORY / "speechocean762/train"
    result = cli("evaluate", training_corpus, "-o", tmp_path, "--bundle", "base")
    assert result.status == 1
    assert "was trained on" in result.err


@pytest.mark.slow
def test_run_tiny_recipe_completes_every_stage(cli, tmp_path):
    recipe_directory = REPOSITORY_ROOT / "recipes/tiny"
    result = cli("run", recipe_directory, "--corpora", CORPORA_DIRECTORY, "-o", tmp_path)
    assert result.status == 0
    assert "Table 8" in result.out
    results = json.loads((tmp_path / "test/results.json").read_text())
    expected_systems = {"pooled", "matched", "forced-child", "forced-general", "stock"}
    assert results["routes"] == {"child": False}
    assert set(results["groups"]["child"]["others"]) == expected_systems
    assert set(results["data"]) == {"train", "dev", "test"}
    routes = agerouter.load(tmp_path / "bundle").bundle.settings.routes_by_name.values()
    assert RouteRole.CONTROL not in {route.role for route in routes}
