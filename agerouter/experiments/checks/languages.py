"""Measure the errors of language detection, and the accuracy and cost of each fallback model."""

import functools
from dataclasses import replace

from agerouter.bundle.store import resolve_model_name
from agerouter.corpus import Utterance
from agerouter.corpus.splits import sample_evenly
from agerouter.errors import NoDataError
from agerouter.experiments.checks.context import CheckContext, compute_percentage
from agerouter.experiments.clips import (
    LoadedClips,
    compute_total_duration,
    load_readable_clips,
    load_up_to_duration,
    partition_clips,
)
from agerouter.experiments.measurement import time_call
from agerouter.languages import find_language_code
from agerouter.pipeline.router import Router, load
from agerouter.pipeline.transcript import select_main_turn
from agerouter.runtime.model_files import fetch_model_file
from agerouter.scoring import WordErrors, count_utterance_errors
from agerouter.training.corpora import FOREIGN_TEXT_COLUMN
from agerouter.types.decision import FALLBACK_ROUTE

DETECTION_SIZE_FACTOR = 3  # times `--clips`, because a rare error needs a large sample
MAX_MEAN_CLIP_SECONDS = 8.0  # a corpus of longer clips contributes fewer
FALLBACK_MODELS = ("base", "small", "turbo")


def check_language_detection(context: CheckContext) -> str:
    """Report the percentage of each corpus's clips detected as their language, and as English."""
    labeled_clips = [clip for clip in context.test_set if clip.language]
    if not labeled_clips:
        raise NoDataError("no test clip declares its language")
    sample_size = DETECTION_SIZE_FACTOR * context.clip_count
    rows = []
    for name, clips in partition_clips(labeled_clips, _get_detection_row_name).items():
        sample = load_up_to_duration(
            sample_evenly(clips, sample_size), sample_size * MAX_MEAN_CLIP_SECONDS
        )
        is_correct = []
        is_english = []
        for clip, turns in zip(sample, context.route_recordings(sample.values()), strict=True):
            if turns:
                detected_language = select_main_turn(turns).language
                is_correct.append(detected_language == find_language_code(clip.language))
                is_english.append(detected_language == "en")
        rows.append(
            [name, len(is_correct), compute_percentage(is_correct), compute_percentage(is_english)]
        )
    header = ["Speech", "Clips", "Language correct", "Taken for English"]
    return context.render_table("The detected language of test clips with speech (%)", header, rows)


def check_fallback_models(context: CheckContext) -> str:
    """Report each fallback model's WER, speed and size, in languages that the base model lacks."""
    model_languages = context.router.models.engine.capabilities.languages
    clips = [
        clip
        for clip in context.dev_set
        if clip.extra.get(FOREIGN_TEXT_COLUMN)
        and find_language_code(clip.language) not in (None, *model_languages)
    ]
    if not clips:
        raise NoDataError("the dev set has no text in a language that the base model lacks")
    clips_by_language = partition_clips(clips, lambda clip: str(find_language_code(clip.language)))
    clips_per_language = max(1, context.clip_count // len(clips_by_language))
    sample: LoadedClips = {}
    for language_clips in clips_by_language.values():
        sample.update(load_readable_clips(sample_evenly(language_clips, clips_per_language)))
    rows = [_measure_fallback_model(context, name, sample) for name in FALLBACK_MODELS]
    title = (
        f"Fallback models on {len(sample)} dev clips in {', '.join(clips_by_language)}, with the "
        "language given. Characters count as words in scripts without spaces"
    )
    header = ["Whisper", "Words", "WER (%)", "Times real time", "Download (MB)"]
    return context.render_table(title, header, rows)


def _get_detection_row_name(clip: Utterance) -> str:
    language_label = "English" if find_language_code(clip.language) == "en" else "other"
    return f"{clip.corpus}, {language_label}"


def _measure_fallback_model(
    context: CheckContext, model_name: str, clips: LoadedClips
) -> list[object]:
    """Return the table's row for the fallback model `model_name`."""
    router = load(context.bundle_directory, device=context.device, fallback_model=model_name)
    router.models.get_recognizer(FALLBACK_ROUTE)  # loading is not timed
    seconds, texts = time_call(functools.partial(_transcribe_with_fallback, router), clips)
    total_errors = WordErrors()
    for clip, text in zip(clips, texts, strict=True):
        reference_clip = replace(clip, text=clip.extra[FOREIGN_TEXT_COLUMN])
        total_errors += count_utterance_errors(reference_clip, text, clip.language)
    speed = compute_total_duration(clips.values()) / seconds
    weights_path = fetch_model_file(resolve_model_name(model_name), "model.safetensors")
    megabytes = weights_path.stat().st_size // 10**6
    return [model_name, total_errors.words, total_errors.wer, speed, megabytes]


def _transcribe_with_fallback(router: Router, clips: LoadedClips) -> list[str]:
    return [
        router.transcribe(samples, language=clip.language, route=FALLBACK_ROUTE).text
        for clip, samples in clips.items()
    ]
