"""Stage 1: load the audio of a recording, as a mono mix or channel by channel."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from agerouter.audio import AudioSlice, AudioSource, load_audio, load_channels
from agerouter.audio.files import read_declared_duration
from agerouter.audio.samples import get_duration
from agerouter.errors import AgeRouterError, AudioError
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.runtime.scheduler import Job, get_scheduler
from agerouter.types.options import TranscribeOptions
from agerouter.types.span import Samples, Span

FILE_BYTES_PER_SECOND = 16_000  # of a typical compressed file
ARRAY_BYTES_PER_SECOND = 64_000  # of float32 samples at 16 kHz


def load_recordings(
    audio: AudioSource, options: TranscribeOptions, job: Job, corrupt_spans: list[Span]
) -> Iterator[AnalyzedRecording]:
    """Load and segment `audio` on the scheduler, which shares the cores between jobs.

    Args:
        audio: The recording.
        options: Gives `sample_rate`, `channels` and `clip_spans`.
        job: Its `audio_seconds` is set to the true duration.
        corrupt_spans: The spans that cannot be decoded are appended to it.

    Yields:
        The mono mix; or with `options.channels`, each channel, which is read only when needed.

    Raises:
        AudioError: The audio cannot be read, or ends before every clip span.
    """
    if hasattr(audio, "read") and not _is_seekable(audio):  # a worker must not block on a pipe
        audio = audio.read()
    channel_samples = load_channels(audio, options.sample_rate, corrupt_spans)
    channel_indices = itertools.count()

    def analyze_samples(samples: Samples, channel: int | None) -> AnalyzedRecording:
        job.audio_seconds = get_duration(samples)
        if options.clip_spans:
            samples = _silence_outside(samples, options.clip_spans)
        return AnalyzedRecording(samples, channel)

    def load_mix() -> AnalyzedRecording:
        return analyze_samples(load_audio(audio, options.sample_rate, corrupt_spans), None)

    def load_next_channel() -> AnalyzedRecording | None:
        samples = next(channel_samples, None)
        return None if samples is None else analyze_samples(samples, next(channel_indices))

    if options.channels:
        yield from iter(lambda: get_scheduler().run(load_next_channel), None)
    else:
        yield get_scheduler().run(load_mix)


def read_duration(audio: AudioSource) -> float:
    """Return the duration of `audio` in seconds by its header, or else `estimate_duration`."""
    if isinstance(audio, AudioSlice) and not audio.end:
        return max(0.0, read_duration(audio.path) - (audio.start or 0))
    if isinstance(audio, str | os.PathLike) and os.path.isfile(audio):  # a pipe is read only once
        return read_declared_duration(Path(audio)) or estimate_duration(audio)
    return estimate_duration(audio)


def estimate_duration(audio: Any) -> float:
    """Estimate the duration of `audio` in seconds from its size, without decoding it."""
    if isinstance(audio, AudioSlice):
        return audio.end - (audio.start or 0) if audio.end else estimate_duration(audio.path)
    with suppress(OSError, ValueError):
        if isinstance(audio, str | os.PathLike):
            return os.path.getsize(audio) / FILE_BYTES_PER_SECOND
        if _is_seekable(audio):
            position = audio.tell()
            end_position = audio.seek(0, os.SEEK_END) or position
            audio.seek(position)
            return (end_position - position) / FILE_BYTES_PER_SECOND
    if isinstance(audio, bytes):
        return len(audio) / FILE_BYTES_PER_SECOND
    return getattr(audio, "nbytes", 0) / ARRAY_BYTES_PER_SECOND


def parse_clip_timestamps(clip_timestamps: str | Sequence[float]) -> list[Span]:
    """Parse alternating start and end times in seconds, of which the last end is optional.

    Returns:
        The spans; empty if they select the full recording.

    Raises:
        AgeRouterError: A time is no number or is negative, or a span does not end after it starts.
    """
    error_message = (
        f"cannot read clip_timestamps {clip_timestamps!r}; "
        "give starts and ends in seconds, like 0,30"
    )
    is_text = isinstance(clip_timestamps, str)
    values = str(clip_timestamps).replace(",", " ").split() if is_text else clip_timestamps
    try:
        times = [float(value) for value in values]
    except (TypeError, ValueError):
        raise AgeRouterError(error_message) from None
    if len(times) % 2:
        times.append(math.inf)
    spans = [Span(start, end) for start, end in itertools.batched(times, 2)]
    if not all(0 <= span.start < span.end for span in spans):
        raise AgeRouterError(error_message)
    return [] if spans == [Span(0, math.inf)] else spans


def _silence_outside(samples: Samples, clip_spans: Sequence[Span]) -> Samples:
    """Return a copy of `samples` that is zero outside `clip_spans`, so that times are kept."""
    duration = get_duration(samples)
    if all(span.start >= duration for span in clip_spans):
        raise AudioError(
            f"ends at {duration:.1f} s, before every clip; give clip_timestamps in seconds"
        )
    result = np.zeros_like(samples)
    for start, end in clip_spans:
        span = Span(start, min(end, duration))
        span.slice_samples(result)[:] = span.slice_samples(samples)
    return result


def _is_seekable(file: Any) -> bool:
    return hasattr(file, "seekable") and file.seekable()
