"""Measure the gain of `adapt` on recordings of joined clips, and its cost to other speakers."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import soundfile
from whisper.utils import format_timestamp

from agerouter.audio.samples import get_duration
from agerouter.corpus import Utterance
from agerouter.corpus.splits import sample_evenly, sample_per_subset
from agerouter.errors import NoDataError
from agerouter.evaluation.reports.blocks import describe_change
from agerouter.experiments.checks.context import CheckContext, transcribe_texts
from agerouter.experiments.clips import (
    LoadedClips,
    compute_total_duration,
    get_corpus_name,
    get_speaker_key,
    has_verbatim_text,
    join_clips,
    load_readable_clips,
    load_up_to_duration,
    partition_clips,
)
from agerouter.experiments.measurement import ProcessMeasurement, measure_process
from agerouter.pipeline.router import load
from agerouter.scoring import WordErrors, compute_change_interval
from agerouter.training.adapt import MIN_TRAINING_MINUTES
from agerouter.training.validation import PairedErrorCounts
from agerouter.types.age import AgeGroup
from agerouter.types.span import SAMPLE_RATE

HOLDOUT_INTERVAL = 4  # every fourth clip of a speaker is held out for testing
CORRUPT_CUE_FRACTION = 0.1  # half of these cues have another clip's text, and half are shifted
CUE_SHIFT_RANGE = (1.0, 3.0)  # seconds
MIN_ELDERLY_CLIP_COUNT = 30  # of one speaker, for a meaningful measurement
OTHER_ADULT_SECONDS_PER_CLIP = 5.0

type TranscriptKind = Literal["srt", "corrupt-srt", "txt", "none"]


class TranscriptCondition(NamedTuple):
    """The transcripts that `adapt` is given, and the name of their rows in the table."""

    name: str
    kind: TranscriptKind


SUBTITLE_CONDITIONS = [TranscriptCondition("Subtitles", "srt")]
OTHER_TEXT_CONDITIONS = [
    TranscriptCondition("Plain text, without times or line breaks", "txt"),
    TranscriptCondition("A tenth of the cues wrong or shifted", "corrupt-srt"),
    TranscriptCondition("No transcript", "none"),
]


def check_adaptation_with_subtitles(context: CheckContext) -> str:
    """Report the WER before and after adapting to test adults, with correct subtitles."""
    return _check_adult_adaptation(context, SUBTITLE_CONDITIONS)


def check_adaptation_with_other_texts(context: CheckContext) -> str:
    """Report the WER before and after adapting with plain text, corrupt subtitles or no text."""
    return _check_adult_adaptation(context, OTHER_TEXT_CONDITIONS)


def check_elderly_adaptation(context: CheckContext) -> str:
    """Report the WER before and after adapting to the elderly speaker with the most clips.

    The speaker may be in any split, because `adapt` does not start from the elderly route.
    """
    elderly_clips = [
        clip
        for clip in (*context.train_set, *context.dev_set, *context.full_test_set)
        if clip.text and clip.speaker and clip.group == AgeGroup.ELDERLY
    ]
    clips = max(partition_clips(elderly_clips, get_speaker_key).values(), key=len, default=[])
    if len(clips) < MIN_ELDERLY_CLIP_COUNT:
        raise NoDataError(f"no elderly speaker has {MIN_ELDERLY_CLIP_COUNT} clips with a text")
    title = (
        f"WER (%) before and after `adapt --group elderly`, for one speaker of {clips[0].corpus} "
        f"with {len(clips)} clips. Every fourth is kept apart, and the interval is over clips"
    )
    return _measure_adaptation(
        context, title, [clips], SUBTITLE_CONDITIONS, {}, "--group", "elderly"
    )


def write_recordings(
    directory: Path, speaker_clips: Sequence[LoadedClips], transcript_kind: TranscriptKind
) -> None:
    """Write one recording of joined clips for each speaker, as input for `adapt`.

    Args:
        directory: Is created, and receives 0.flac, 1.flac and so on.
        speaker_clips: The clips of each speaker.
        transcript_kind: The transcript to write with each recording.
    """
    directory.mkdir(parents=True)
    rng = np.random.default_rng(0)
    all_texts = [str(clip.text) for clips in speaker_clips for clip in clips]
    for speaker_index, clips in enumerate(speaker_clips):
        joined_clip, samples = join_clips(clips)
        path = directory / f"{speaker_index}.flac"
        soundfile.write(path, samples, SAMPLE_RATE)
        if transcript_kind == "txt":
            path.with_suffix(".txt").write_text(str(joined_clip.text), "utf-8")
        elif transcript_kind != "none":
            corrupt_fraction = CORRUPT_CUE_FRACTION if transcript_kind == "corrupt-srt" else 0.0
            cues = _format_cues(clips, all_texts, corrupt_fraction, rng)
            path.with_suffix(".srt").write_text("".join(cues), "utf-8")


def _format_cues(
    clips: LoadedClips, all_texts: Sequence[str], corrupt_fraction: float, rng: np.random.Generator
) -> Iterator[str]:
    """Yield an SRT cue for each of `clips`, of which about `corrupt_fraction` are corrupted."""
    start = 0.0
    for cue_number, (clip, samples) in enumerate(clips.items(), 1):
        end = start + get_duration(samples)
        text = clip.text
        shift = 0.0
        random_value = rng.random()
        if random_value < corrupt_fraction / 2:
            text = rng.choice(all_texts)
        elif random_value < corrupt_fraction:
            shift = max(-start, rng.choice([-1, 1]) * rng.uniform(*CUE_SHIFT_RANGE))
        timestamps = [format_timestamp(time + shift, True, ",") for time in (start, end)]
        yield f"{cue_number}\n{' --> '.join(timestamps)}\n{text}\n\n"
        start = end


def _check_adult_adaptation(
    context: CheckContext, conditions: Sequence[TranscriptCondition]
) -> str:
    """Adapt to the test adults of the corpus that has the most clips with verbatim texts."""
    adult_clips = [
        clip
        for clip in context.full_test_set
        if clip.group == AgeGroup.ADULT and clip.text and has_verbatim_text(clip)
    ]
    clips_by_corpus = partition_clips(adult_clips, get_corpus_name)
    if not clips_by_corpus:
        raise NoDataError("the test set has no adult's clip with a text")
    corpus = max(clips_by_corpus, key=lambda name: len(clips_by_corpus[name]))
    speaker_clips = list(partition_clips(clips_by_corpus.pop(corpus), get_speaker_key).values())
    other_clips = [clip for clips in clips_by_corpus.values() for clip in clips]
    other_adults = _load_equal_durations(sample_per_subset(other_clips, 2 * context.clip_count))
    title = (
        f"WER (%) before and after `adapt`, with no language or group given. Each of {corpus}'s "
        f"{len(speaker_clips)} test adults has one recording of joined clips, and every fourth "
        "clip is kept apart to test on, alone and joined by speaker. Other adults are those of "
        "the other corpora"
    )
    return _measure_adaptation(context, title, speaker_clips, conditions, other_adults)


def _load_equal_durations(clips: Sequence[Utterance]) -> LoadedClips:
    """Load at most the same duration of `clips` from each corpus, whatever its clip length."""
    corpora = partition_clips(clips, get_corpus_name).values()
    target_seconds = OTHER_ADULT_SECONDS_PER_CLIP * max(map(len, corpora), default=0)
    loaded_clips: LoadedClips = {}
    for corpus_clips in corpora:
        ordered_clips = sample_evenly(corpus_clips, len(corpus_clips))
        loaded_clips |= load_up_to_duration(ordered_clips, target_seconds)
    return loaded_clips


def _measure_adaptation(
    context: CheckContext,
    title: str,
    speaker_clips: Sequence[Sequence[Utterance]],
    conditions: Sequence[TranscriptCondition],
    other_adults: LoadedClips,
    *adapt_arguments: str,
) -> str:
    """Run `adapt` under each of `conditions`, and test on held-out clips and `other_adults`."""
    training_clips, holdout_clips = _split_holdout(speaker_clips)
    training_audio = (samples for clips in training_clips for samples in clips.values())
    training_minutes = compute_total_duration(training_audio) / 60
    if training_minutes < MIN_TRAINING_MINUTES:
        raise NoDataError(f"its speakers have under {MIN_TRAINING_MINUTES} minutes to train on")
    test_sets = {"Their other clips": holdout_clips}
    if len(speaker_clips) > 1:  # the passages of one speaker would give no interval
        test_sets["The same, joined"] = _join_by_speaker(holdout_clips)
    if other_adults:
        test_sets["Other adults"] = other_adults
    original_texts = {
        name: transcribe_texts(context.router, clips.values()) for name, clips in test_sets.items()
    }
    context.unload_models()

    is_timed = len(conditions) == 1
    header = ["Given", "Tested on", "Words", "Before", "After", "Change"]
    if is_timed:
        header += ["Minutes", "GB"]
    rows = []
    command_outputs = []
    for condition in conditions:
        directory = context.run_directory / "adapt" / condition.kind
        shutil.rmtree(directory, ignore_errors=True)
        write_recordings(directory / "recordings", training_clips, condition.kind)
        process = _run_adapt_command(context, directory, adapt_arguments, is_timed)
        command_outputs.append(f"{condition.name}:\n\n" + process.output.rpartition("\n\n")[0])
        adapted_router = load(directory / "bundle", device=context.device)
        for name, clips in test_sets.items():
            adapted_texts = transcribe_texts(adapted_router, clips.values())
            paired_errors = context.count_paired_errors(clips, original_texts[name], adapted_texts)
            row = [condition.name, name, *_summarize_change(paired_errors, len(speaker_clips))]
            if is_timed and clips is holdout_clips:
                row += [process.seconds / 60, process.peak_megabytes / 1000]
            elif is_timed:
                row += [None, None]
            rows.append(row)
    title += f". The recordings last {training_minutes:.0f} minutes"
    table = context.render_table(title, header, rows, label_column_count=2)
    return "\n\n".join([table, "What the command printed follows.", *command_outputs])


def _split_holdout(
    speaker_clips: Sequence[Sequence[Utterance]],
) -> tuple[list[LoadedClips], LoadedClips]:
    """Load the training clips of each speaker, and the held-out clips of all speakers."""
    holdout_clips: LoadedClips = {}
    for clips in speaker_clips:
        holdout_clips.update(load_readable_clips(clips[HOLDOUT_INTERVAL - 1 :: HOLDOUT_INTERVAL]))
    training_clips = []
    for clips in speaker_clips:
        remaining_clips = [clip for clip in clips if clip not in holdout_clips]
        training_clips.append(dict(load_readable_clips(remaining_clips)))
    return training_clips, holdout_clips


def _join_by_speaker(clips: LoadedClips) -> LoadedClips:
    """Return one passage for each speaker, with all of their `clips`."""
    speaker_clips = partition_clips(clips, get_speaker_key).values()
    return dict(join_clips({clip: clips[clip] for clip in group}) for group in speaker_clips)


def _run_adapt_command(
    context: CheckContext, directory: Path, adapt_arguments: Sequence[str], is_timed: bool
) -> ProcessMeasurement:
    """Adapt to `directory`/recordings, into `directory`/bundle. A timed run has an empty cache."""
    cache_directory = directory / "cache"
    arguments = ["-m", "agerouter", "adapt", directory / "recordings", "-o", directory / "bundle"]
    arguments += ["--bundle", context.bundle_directory, "--device", context.device]
    environment = {"AGEROUTER_CACHE": str(cache_directory)} if is_timed else {}
    process = measure_process([*arguments, *adapt_arguments], environment)
    shutil.rmtree(cache_directory, ignore_errors=True)
    return process


def _summarize_change(paired_errors: list[PairedErrorCounts], speaker_count: int) -> list[object]:
    """Return the word count, both WERs, and their difference with its interval.

    The interval is over speakers, or over clips if `speaker_count` is 1.
    """
    clips, original_errors, adapted_errors = zip(*paired_errors, strict=True)
    resampling_units = [clip.speaker_key if speaker_count > 1 else clip.id for clip in clips]
    interval = compute_change_interval(resampling_units, original_errors, adapted_errors)
    original_total = sum(original_errors, WordErrors())
    adapted_total = sum(adapted_errors, WordErrors())
    change = describe_change((adapted_total.wer or 0) - (original_total.wer or 0), interval)
    return [original_total.words, original_total.wer, adapted_total.wer, change]
