"""Build recordings from test clips, so that their texts, speech times and groups are known."""

from collections.abc import Iterable

import numpy as np

from agerouter.audio.samples import get_duration
from agerouter.audio.vad import find_speech
from agerouter.errors import NoDataError
from agerouter.experiments.clips import LoadedClips, join_clips, sort_by_speaker
from agerouter.types.span import SAMPLE_RATE, Samples, Span

NOISE_FLOOR_RMS = 1e-4  # a real recording has no digital silence


def join_each_sample(clip_samples: Iterable[LoadedClips]) -> LoadedClips:
    """Join the clips of each of `clip_samples` into one recording, speaker by speaker.

    Returns:
        The audio of each recording, under its first clip with the texts of all its clips.

    Raises:
        NoDataError: If all of `clip_samples` are empty.
    """
    recordings = {}
    for clips in filter(None, clip_samples):
        joined_clip, samples = join_clips({clip: clips[clip] for clip in sort_by_speaker(clips)})
        recordings[joined_clip] = samples
    if not recordings:
        raise NoDataError("no test clip could be read")
    return recordings


def join_with_pauses(
    clips: Iterable[Samples], pause_range: tuple[float, float], rng: np.random.Generator
) -> tuple[Samples, list[list[Span]]]:
    """Join clips with random pauses, which their own leading and trailing silence fills.

    Args:
        clips: The audio to join. A clip without speech is skipped.
        pause_range: The minimum and maximum seconds between the speech of two clips.
        rng: Draws the pauses and the noise floor.

    Returns:
        The recording, and the spans of each clip's speech in it.
    """
    min_pause_seconds, max_pause_seconds = pause_range
    padding_seconds = max_pause_seconds
    excerpts = [np.zeros(1, np.float32)]
    speech_spans: list[list[Span]] = []
    offset = 0.0
    leading_seconds = min_pause_seconds / 2
    for samples in clips:
        regions = find_speech(samples).regions
        if not regions:
            speech_spans.append([])
            continue
        trailing_seconds = rng.uniform(min_pause_seconds, max_pause_seconds) / 2
        start = regions[0].start - leading_seconds
        end = regions[-1].end + trailing_seconds
        padded_samples = np.pad(samples, round(padding_seconds * SAMPLE_RATE))
        excerpt = Span(padding_seconds + start, padding_seconds + end).slice_samples(padded_samples)
        excerpts.append(excerpt)
        speech_spans.append(
            [Span(region.start - start + offset, region.end - start + offset) for region in regions]
        )
        offset += get_duration(excerpt)
        leading_seconds = trailing_seconds
    recording = np.concatenate(excerpts)
    noise = NOISE_FLOOR_RMS * rng.standard_normal(len(recording), np.float32)
    return recording + noise, speech_spans
