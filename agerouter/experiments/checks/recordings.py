"""Measure cue times, WER and memory in long recordings that are made of test clips."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import soundfile

from agerouter.audio.samples import get_duration
from agerouter.experiments.checks.concatenation import (
    join_each_sample,
    join_with_pauses,
)
from agerouter.experiments.checks.context import CheckContext, compute_percentage, transcribe_texts
from agerouter.experiments.clips import (
    compute_total_duration,
    get_group_name,
    get_subset_name,
    partition_clips,
)
from agerouter.experiments.measurement import ProcessMeasurement, measure_process
from agerouter.types.age import CLASSES, AgeGroup
from agerouter.types.decision import BASELINE_ROUTE
from agerouter.types.span import SAMPLE_RATE, Samples, Span
from agerouter.types.transcript import Segment

# The minimum and maximum seconds between the speech of two clips.
CUE_PAUSE_RANGE = (1.0, 8.0)
CUE_TOLERANCE_SECONDS = 0.5
SILENCE_TO_SPEECH_RATIO = 9  # silence lengthens a recording without adding computation


def check_cue_times(context: CheckContext) -> str:
    """Report how often the first cue of a clip starts with its speech, for each age group."""
    rng = np.random.default_rng(0)
    rows = []
    for group, clips in partition_clips(
        context.select_test_clips(*CLASSES), get_group_name
    ).items():
        sample = context.load_sample(clips)
        recording, speech_spans = join_with_pauses(sample.values(), CUE_PAUSE_RANGE, rng)
        segments = context.router.transcribe(recording).segments
        start_errors = [_measure_start_error(spans, segments) for spans in speech_spans if spans]
        accuracy = compute_percentage(error <= CUE_TOLERANCE_SECONDS for error in start_errors)
        rows.append([group, len(start_errors), accuracy, start_errors.count(math.inf)])
    min_pause, max_pause = CUE_PAUSE_RANGE
    title = (
        f"Cues in recordings of test clips with pauses of {min_pause:g} to {max_pause:g} s, with "
        "no language given. A clip's speech starts where our detector finds it in the clip alone, "
        "and a clip without a cue is a miss"
    )
    header = ["Speakers", "Clips", f"First cue within {CUE_TOLERANCE_SECONDS} s (%)"]
    return context.render_table(title, [*header, "Clips without a cue"], rows)


def check_long_recordings(context: CheckContext) -> str:
    """Report the WER of the baseline and of routing, on one recording per corpus and group."""
    test_clips = context.select_test_clips(AgeGroup.CHILD, AgeGroup.ADULT)
    subsets = partition_clips(test_clips, get_subset_name).values()
    recordings = join_each_sample(context.load_sample(clips, 0.5) for clips in subsets)
    baseline_texts = transcribe_texts(
        context.router, recordings.values(), route=BASELINE_ROUTE, language=context.language
    )
    routed_texts = transcribe_texts(context.router, recordings.values())
    paired_errors = context.count_paired_errors(recordings, baseline_texts, routed_texts)
    rows = []
    for clip, baseline_errors, routed_errors in paired_errors:
        minutes = get_duration(recordings[clip]) / 60
        wers = baseline_errors.wer, routed_errors.wer
        rows.append([get_subset_name(clip), minutes, baseline_errors.words, *wers])
    title = "WER (%) of recordings of joined test clips. Only the baseline is given the language"
    header = ["Speech", "Minutes", "Words", "Baseline", "Automatic"]
    return context.render_table(title, header, rows)


def check_peak_memory(context: CheckContext) -> str:
    """Report the time and memory of `agerouter transcribe` on a short and a long recording."""
    sample = context.load_sample(context.select_test_clips(*CLASSES), 0.5)
    [speech] = join_each_sample([sample]).values()
    speech_and_silence = np.pad(speech, (0, SILENCE_TO_SPEECH_RATIO * len(speech)))
    rows = []
    for blocks in ([speech], [speech_and_silence] * 3):
        process = _measure_transcribe_command(context, blocks)
        total_minutes = compute_total_duration(blocks) / 60
        speech_minutes = len(blocks) * get_duration(speech) / 60
        rows.append([total_minutes, speech_minutes, process.seconds, process.peak_megabytes])
    title = "`agerouter transcribe` as a recording of joined test clips and silence grows"
    header = ["Minutes", "Of speech", "Seconds taken", "Peak memory (MB)"]
    return context.render_table(title, header, rows)


def _measure_start_error(speech_spans: list[Span], segments: Sequence[Segment]) -> float:
    """Return the seconds between the starts of the speech and of its first segment, or infinity."""
    start = speech_spans[0].start
    end = speech_spans[-1].end
    for segment in segments:
        if segment.end > start and segment.start < end:
            return abs(segment.start - start)
    return math.inf


def _measure_transcribe_command(context: CheckContext, blocks: list[Samples]) -> ProcessMeasurement:
    """Write `blocks` to one file, and measure `agerouter transcribe` on it."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "recording.flac")
        with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1) as audio_file:
            for block in blocks:
                audio_file.write(block)
        options = ["--bundle", context.bundle_directory, "--device", context.device]
        return measure_process(["-m", "agerouter", "transcribe", path, *options])
