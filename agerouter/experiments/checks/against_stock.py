"""Compare the bundle, with no options, against the system `stock` on difficult input."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from agerouter.audio import load_audio
from agerouter.audio.samples import get_duration
from agerouter.corpus import Utterance
from agerouter.corpus.splits import sample_evenly
from agerouter.errors import NoDataError
from agerouter.experiments.checks.context import CheckContext, transcribe_texts
from agerouter.experiments.checks.degradations import DEGRADATIONS
from agerouter.experiments.clips import (
    ClipKey,
    LoadedClips,
    compute_total_duration,
    get_corpus_name,
    get_overall_key,
    get_speaker_key,
    interleave_clips,
    join_clips,
    load_readable_clips,
    load_up_to_duration,
    partition_clips,
)
from agerouter.languages import find_language_code
from agerouter.parallel import map_threaded
from agerouter.pipeline.concurrency import MAX_CONCURRENT_RECORDINGS
from agerouter.scoring import count_utterance_errors
from agerouter.training.corpora import FOREIGN_TEXT_COLUMN
from agerouter.training.validation import PairedErrorCounts
from agerouter.types.span import Samples

SYSTEM_NAMES = ("Stock", "The bundle")
MAX_SHORT_SECONDS = 10.0
LONG_RECORDING_SECONDS = 40.0  # more than one chunk
CLIPS_PER_LONG_RECORDING = 8  # one long recording is built for every 8 of `--clips`


def check_degraded_speech(context: CheckContext) -> str:
    """Compare on short clips and long recordings under each of DEGRADATIONS."""
    clips = context.list_verbatim_clips()
    recordings_by_length = {
        "short": _load_short_clips(clips, context.clip_count),
        "long": _join_long_recordings(
            clips, max(1, context.clip_count // CLIPS_PER_LONG_RECORDING)
        ),
    }
    variants: LoadedClips = {}
    for name, degrade in DEGRADATIONS.items():
        for length, recordings in recordings_by_length.items():
            for seed, (clip, samples) in enumerate(recordings.items()):
                variant = replace(clip, id=f"{clip.id}/{name}/{length}", corpus=f"{name}, {length}")
                variants[variant] = degrade(samples, np.random.default_rng(seed))
    title = "WER (%) of test clips, and of long recordings of one speaker's clips, when degraded"
    return _compare_with_stock(context, title, variants, get_corpus_name)


def check_mixed_channels(context: CheckContext) -> str:
    """Compare on complete calls, whose rows in the test set each name one channel."""
    calls: LoadedClips = {}
    for rows in context.list_calls():
        path = str(rows[0].audio)
        text = " ".join(str(row.text) for row in rows)
        calls[replace(rows[0], text=text, speaker=path)] = load_audio(path)
    title = "WER (%) of whole calls with their channels mixed. Each call counts as one speaker"
    return _compare_with_stock(context, title, calls, get_corpus_name)


def check_other_languages(context: CheckContext) -> str:
    """Compare on the test clips in the base model's languages other than English."""
    model_languages = context.router.models.engine.capabilities.languages
    clips = []
    for clip in context.test_set:
        text = clip.extra.get(FOREIGN_TEXT_COLUMN)
        language = find_language_code(clip.language)
        if text and language in model_languages:
            clips.append(replace(clip, text=text, language=language))
    if not clips:
        raise NoDataError("the test set has no text in another of the base model's languages")
    sample: LoadedClips = {}
    for language_clips in partition_clips(clips, _get_language).values():
        sample.update(load_readable_clips(sample_evenly(language_clips, context.clip_count)))
    return _compare_with_stock(context, "WER (%) in other languages", sample, _get_language)


def _compare_with_stock(
    context: CheckContext, title: str, recordings: LoadedClips, get_row_name: ClipKey
) -> str:
    engine = context.router.models.engine

    def transcribe_stock(samples: Samples) -> str:
        return engine.transcribe_stock(samples, None)

    stock_texts = list(
        map_threaded(transcribe_stock, recordings.values(), MAX_CONCURRENT_RECORDINGS)
    )
    bundle_texts = transcribe_texts(context.router, recordings.values())
    paired_errors = []
    for clip, stock_text, bundle_text in zip(recordings, stock_texts, bundle_texts, strict=True):
        language = clip.language or context.language
        stock_errors = count_utterance_errors(clip, stock_text, language)
        bundle_errors = count_utterance_errors(clip, bundle_text, language)
        paired_errors.append(PairedErrorCounts(clip, stock_errors, bundle_errors))
    title += ". Neither system is given the language"
    return context.render_comparison(
        title, SYSTEM_NAMES, paired_errors, get_row_name, get_overall_key
    )


def _load_short_clips(clips: list[Utterance], clip_count: int) -> LoadedClips:
    """Load `clip_count` of `clips`, from each corpus in turn."""
    short_clips: LoadedClips = {}
    for clip, samples in load_readable_clips(_interleave_corpora(clips)):
        if len(short_clips) == clip_count:
            break
        if get_duration(samples) <= MAX_SHORT_SECONDS:
            short_clips[clip] = samples
    return short_clips


def _join_long_recordings(clips: list[Utterance], recording_count: int) -> LoadedClips:
    """Join the clips of each of `recording_count` speakers, from each corpus in turn."""
    clips_by_speaker = partition_clips(clips, get_speaker_key)
    first_clips = [speaker_clips[0] for speaker_clips in clips_by_speaker.values()]
    recordings: LoadedClips = {}
    for first_clip in _interleave_corpora(first_clips):
        if len(recordings) == recording_count:
            break
        speaker_clips = clips_by_speaker[first_clip.speaker_key]
        loaded_clips = load_up_to_duration(speaker_clips, LONG_RECORDING_SECONDS)
        if compute_total_duration(loaded_clips.values()) >= LONG_RECORDING_SECONDS:
            joined_clip, samples = join_clips(loaded_clips)
            recordings[replace(first_clip, text=joined_clip.text)] = samples
    return recordings


def _interleave_corpora(clips: list[Utterance]) -> Iterator[Utterance]:
    corpora = partition_clips(clips, get_corpus_name).values()
    return interleave_clips(sample_evenly(corpus, len(corpus)) for corpus in corpora)


def _get_language(clip: Utterance) -> str:
    return str(clip.language)
