"""Compare the bundle's recognizer with openai-whisper, with float32, and with other models."""

import itertools
import os
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import patch

from agerouter.bundle.schema import DEFAULT_BASE_MODEL, BundleSettings
from agerouter.bundle.store import Bundle
from agerouter.corpus import Utterance
from agerouter.errors import LanguageError, ModelError, NoDataError
from agerouter.experiments.checks.concatenation import join_each_sample
from agerouter.experiments.checks.context import CheckContext, transcribe_texts
from agerouter.experiments.clips import (
    LoadedClips,
    compute_total_duration,
    get_group_name,
    get_overall_key,
    has_verbatim_text,
    partition_clips,
)
from agerouter.experiments.measurement import time_call
from agerouter.pipeline.router import Router, load
from agerouter.runtime.model_files import PARAKEET_MODEL_ID
from agerouter.scoring import WordErrors, count_utterance_errors
from agerouter.types.age import CLASSES, AgeGroup
from agerouter.types.decision import BASELINE_ROUTE

STOCK_MODELS = (DEFAULT_BASE_MODEL, "openai/whisper-large-v3-turbo", PARAKEET_MODEL_ID)
WARM_UP_CLIP_COUNT = 2


class TimedTranscription(NamedTuple):
    """The speed of a router, in multiples of real time, and its text of each clip."""

    speed: float
    texts: dict[Utterance, str]


def check_baseline_against_openai(context: CheckContext) -> str:
    """Report the WER of openai-whisper and of the baseline, on short clips and a long recording."""
    engine = context.router.models.engine
    if "openai" not in engine.capabilities.export_formats:
        raise NoDataError("openai-whisper cannot run this bundle's model")
    test_clips = context.select_test_clips(*CLASSES)
    clips = context.load_stratified_sample(test_clips, get_group_name, 1 / 3)
    verbatim_clips = {clip: samples for clip, samples in clips.items() if has_verbatim_text(clip)}
    [(joined_clip, joined_samples)] = join_each_sample([verbatim_clips or clips]).items()
    joined_clip = replace(joined_clip, id="joined")
    clips[joined_clip] = joined_samples
    baseline_texts = transcribe_texts(
        context.router, clips.values(), route=BASELINE_ROUTE, language=context.language
    )
    stock_texts = [engine.transcribe_stock(samples, context.language) for samples in clips.values()]
    return context.render_comparison(
        "WER (%) of openai-whisper's own `transcribe` and of our baseline, given the language",
        ["openai-whisper", "Baseline"],
        context.count_paired_errors(clips, stock_texts, baseline_texts),
        lambda clip: "joined into one recording" if clip is joined_clip else "short clips",
    )


def check_reduced_precision(context: CheckContext) -> str:
    """Report the WER in float32 and in the precision that the device uses by default."""
    precision = context.router.models.engine.settings["precision"]
    if precision == "float32":
        raise NoDataError("the bundle already runs in float32 here")
    clips = context.load_stratified_sample(context.select_test_clips(*CLASSES), get_group_name, 0.5)
    default_texts = transcribe_texts(context.router, clips.values())
    with patch.dict(os.environ, AGEROUTER_FLOAT32="1"):
        float32_router = load(context.bundle_directory, device=context.device)
        float32_texts = transcribe_texts(float32_router, clips.values())
    return context.render_comparison(
        "WER (%) of automatic routing on test clips, with no language given",
        ["float32", precision],
        context.count_paired_errors(clips, float32_texts, default_texts),
        get_group_name,
        get_overall_key,
    )


def check_stock_models(context: CheckContext) -> str:
    """Report the WER and speed of each of STOCK_MODELS, and of the bundle.

    Children have a row for each corpus, because they differ most between corpora. The other groups
    use only verbatim texts, which a person wrote.
    """
    test_clips = [
        clip
        for clip in context.select_test_clips(*CLASSES)
        if clip.group == AgeGroup.CHILD or has_verbatim_text(clip)
    ]
    clips = context.load_stratified_sample(test_clips, _get_stock_row_name, 1)
    if not clips:
        raise NoDataError("no test clip could be read")
    transcriptions = {}
    for source in STOCK_MODELS:
        bundle = Bundle(context.run_directory, BundleSettings(base_model=source), {})
        router = Router(bundle, device=context.device)
        model_name = source.rpartition("/")[2]
        try:
            transcriptions[model_name] = _time_transcription(
                router, clips, route=BASELINE_ROUTE, language=context.language
            )
        except (ModelError, LanguageError) as error:
            context.omissions.append(str(error))
    transcriptions["The bundle"] = _time_transcription(context.router, clips)

    rows: list[list[object]] = []
    for name, row_clips in partition_clips(clips, _get_stock_row_name).items():
        totals = [
            _sum_clip_errors(row_clips, transcription.texts, context.language)
            for transcription in transcriptions.values()
        ]
        speaker_count = len({clip.speaker_key for clip in row_clips})
        rows.append([name, speaker_count, totals[0].words, *(total.wer for total in totals)])
    speeds = [transcription.speed for transcription in transcriptions.values()]
    rows.append(["Times real time", None, None, *speeds])
    title = (
        f"WER (%) on {len(clips)} test clips: of stock models in our engines with the language "
        "given, and of the bundle with none given"
    )
    return context.render_table(title, ["Speech", "Speakers", "Words", *transcriptions], rows)


def _get_stock_row_name(clip: Utterance) -> str:
    return f"child, {clip.corpus}" if clip.group == AgeGroup.CHILD else str(clip.group)


def _time_transcription(router: Router, clips: LoadedClips, **options: Any) -> TimedTranscription:
    """Time `router` on `clips`, after a warm-up that loads its models."""
    transcribe_texts(router, itertools.islice(clips.values(), WARM_UP_CLIP_COUNT), **options)
    seconds, texts = time_call(
        lambda recordings: transcribe_texts(router, recordings, **options), clips.values()
    )
    speed = compute_total_duration(clips.values()) / seconds
    return TimedTranscription(speed, dict(zip(clips, texts, strict=True)))


def _sum_clip_errors(
    clips: list[Utterance], texts: dict[Utterance, str], language: str
) -> WordErrors:
    errors = (count_utterance_errors(clip, texts[clip], language) for clip in clips)
    return sum(errors, WordErrors())
