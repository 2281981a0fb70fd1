"""The audio on which systems are timed, and the scoring of their transcripts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import soundfile

from agerouter.audio.samples import get_duration
from agerouter.corpus import Utterance
from agerouter.experiments.benchmarks.context import BenchmarkContext
from agerouter.experiments.clips import (
    TYPICAL_CLIP_SECONDS,
    has_verbatim_text,
    join_clips,
    load_up_to_duration,
    sort_by_speaker,
)
from agerouter.scoring import WordErrors, count_utterance_errors
from agerouter.types.span import SAMPLE_RATE

WARM_UP_CLIP_COUNT = 3
LATENCY_CLIP_COUNT = 7


class Workload(NamedTuple):
    """The clips of one measurement.

    Attributes:
        clips: These are transcribed in one timed call.
        duration: The total seconds of `clips`.
        warm_up_clips: These are transcribed first, and not timed.
        latency_clips: These are timed one at a time.
    """

    clips: list[Utterance]
    duration: float
    warm_up_clips: list[Utterance]
    latency_clips: Sequence[Utterance] = ()

    def describe_clips(self) -> str:
        """Return the number and mean duration of `clips`, for a table's title."""
        clip_count = len(self.clips)
        return f"{clip_count} clips of {self.duration / clip_count:.1f} s on average"


def build_short_workload(context: BenchmarkContext) -> Workload:
    """Select `context.clip_count` short clips, and others for the warm-up and the latency.

    No clip is used twice if the manifest has enough, because kernels are cached by input shape.
    """
    candidate_count = context.clip_count + WARM_UP_CLIP_COUNT + 4 * LATENCY_CLIP_COUNT
    candidates = context.load_short_clips(candidate_count)
    durations = {clip: get_duration(samples) for clip, samples in candidates.items()}
    clips = list(candidates)[: context.clip_count]
    spare_clips = list(candidates)[context.clip_count :] or clips
    spare_clips = sorted(spare_clips, key=lambda clip: abs(durations[clip] - TYPICAL_CLIP_SECONDS))
    return Workload(
        clips=clips,
        duration=sum(durations[clip] for clip in clips),
        warm_up_clips=spare_clips[-min(WARM_UP_CLIP_COUNT, len(clips)) :],
        latency_clips=spare_clips[: min(LATENCY_CLIP_COUNT, len(clips))],
    )


def build_long_workload(context: BenchmarkContext, minutes: float) -> Workload:
    """Write one recording of joined clips that lasts about `minutes`.

    It uses only clips with verbatim texts, if there are any, because one rule scores all its text.
    """
    clips = list(filter(has_verbatim_text, context.english_clips)) or context.english_clips
    loaded_clips = load_up_to_duration(sort_by_speaker(clips), 60 * minutes)
    warm_up_clips = build_short_workload(context).warm_up_clips
    joined_clip, samples = join_clips(loaded_clips)
    path = context.temporary_directory / "long.flac"
    soundfile.write(path, samples, SAMPLE_RATE)
    return Workload([replace(joined_clip, audio=path)], get_duration(samples), warm_up_clips)


def list_audio_paths(clips: Sequence[Utterance]) -> list[str]:
    """Return the absolute path of the audio file of each of `clips`."""
    return [str(clip.audio.resolve()) for clip in clips]


def count_total_errors(clips: Sequence[Utterance], texts: Sequence[str]) -> WordErrors:
    """Return the summed word errors of `texts` against the references of `clips`."""
    errors = (count_utterance_errors(clip, text) for clip, text in zip(clips, texts, strict=True))
    return sum(errors, WordErrors())
