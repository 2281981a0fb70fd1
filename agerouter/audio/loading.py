"""Loading of any file or array as 16 kHz audio, either downmixed or one channel at a time."""

import io
import logging
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
from numpy.typing import ArrayLike

from agerouter.audio.crosstalk import measure_levels, mute_crosstalk
from agerouter.audio.files import decode_file, decode_path
from agerouter.audio.samples import convert_array, mix_down
from agerouter.audio.stream_decoder import MAX_JITTER_SECONDS, AudioReadOptions
from agerouter.errors import AudioError
from agerouter.types.span import SAMPLE_RATE, Samples, Span

log = logging.getLogger(__name__)

MAX_SLICE_OVERRUN_SECONDS = 0.5  # A slice may end this long after its file, as Kaldi allows.
MAX_LOGGED_SPAN_COUNT = 5


@dataclass(frozen=True)
class AudioSlice:
    """A time range of an audio file, which is reached by seeking.

    Attributes:
        path: The file.
        start: The start in seconds, or None for the start of the file.
        end: The end in seconds, or None for the end of the file.
        channel: The zero-based index of the only channel to read, or None for all channels.
    """

    path: str | os.PathLike[str]
    start: float | None = None
    end: float | None = None
    channel: int | None = None


type AudioSource = str | os.PathLike[str] | AudioSlice | bytes | BinaryIO | ArrayLike


def load_audio(
    audio: AudioSource, sample_rate: float = SAMPLE_RATE, corrupt_spans: list[Span] | None = None
) -> Samples:
    """Load a recording as 16 kHz mono float32.

    Corrupt parts of a file are replaced with silence, and logged as a warning.

    Args:
        audio: A path, a slice of a file, a file's bytes, a binary file object or an array.
        sample_rate: The sample rate of an array, in Hz. A file declares its own.
        corrupt_spans: A list to which the corrupt parts are appended, in seconds of the result.

    Returns:
        The samples, scaled down if they exceed [-1, 1].

    Raises:
        AudioError: `audio` cannot be read, is empty or too long, or has non-finite samples.
    """
    with add_filename_to_errors(audio):
        options = _create_read_options(audio, downmix_surround=True)
        samples = mix_down(_read_blocks(audio, sample_rate, options))
        _validate_and_scale_samples(samples)
    _report_corrupt_spans(get_audio_name(audio), options, corrupt_spans)
    return samples


def load_channels(
    audio: AudioSource, sample_rate: float = SAMPLE_RATE, corrupt_spans: list[Span] | None = None
) -> Iterator[Samples]:
    """Yield each channel of a recording, with the crosstalk from the other channels muted.

    A file is decoded again for each channel, so that only one is in memory at a time. The
    arguments and errors are those of `load_audio`.
    """
    with add_filename_to_errors(audio):
        name = get_audio_name(audio)
        if hasattr(audio, "read") and not isinstance(audio, io.TextIOBase):
            audio = audio.read()
        options = _create_read_options(audio, downmix_surround=False)
        levels = measure_levels(_read_blocks(audio, sample_rate, options))
        _report_corrupt_spans(name, options, corrupt_spans)
        for channel in range(levels.shape[1]):
            options = _create_read_options(audio, downmix_surround=False)
            blocks = _read_blocks(audio, sample_rate, options)
            samples = mix_down(_select_channel(block, channel) for block in blocks)
            _validate_and_scale_samples(samples)
            mute_crosstalk(samples, levels, channel)
            yield samples
            del samples  # Release the memory before the next channel is decoded.


@contextmanager
def add_filename_to_errors(audio: AudioSource) -> Iterator[None]:
    """Prefix the name of `audio` to the message of any `AudioError` that the block raises."""
    try:
        yield
    except AudioError as error:
        raise AudioError(f"{get_audio_name(audio)}: {error}") from None


def get_audio_name(audio: AudioSource) -> str:
    """Return the path of `audio` for use in messages, or a generic description if it has none."""
    if isinstance(audio, AudioSlice):
        return os.fspath(audio.path)
    if isinstance(audio, str | os.PathLike):
        return os.fspath(audio)
    if isinstance(audio, bytes) or hasattr(audio, "read"):
        return getattr(audio, "name", "audio file")
    return "audio array"


def _create_read_options(audio: AudioSource, *, downmix_surround: bool) -> AudioReadOptions:
    if not isinstance(audio, AudioSlice):
        return AudioReadOptions(downmix_surround=downmix_surround)
    return AudioReadOptions(
        span=Span(audio.start or 0.0, audio.end or math.inf),
        downmix_surround=downmix_surround and audio.channel is None,
    )


def _read_blocks(
    audio: AudioSource, sample_rate: float, options: AudioReadOptions
) -> Iterable[Samples]:
    """Return consecutive blocks of `audio`, shaped (samples, channels)."""
    if isinstance(audio, AudioSlice):
        return _read_slice_blocks(audio, options)
    if isinstance(audio, str | os.PathLike):
        return decode_path(Path(audio), options)
    if isinstance(audio, io.TextIOBase):
        raise AudioError("is open in text mode; open it with mode 'rb'")
    if isinstance(audio, bytes):
        return decode_file(io.BytesIO(audio), options)
    if hasattr(audio, "read"):
        return decode_file(cast(BinaryIO, audio), options)
    return [convert_array(audio, sample_rate)]


def _read_slice_blocks(audio_slice: AudioSlice, options: AudioReadOptions) -> Iterator[Samples]:
    channel = audio_slice.channel
    sample_count = 0
    for block in decode_path(Path(audio_slice.path), options):
        if (channel or 0) >= block.shape[1]:
            raise AudioError(f"has no channel {channel}; count channels from 0")
        sample_count += len(block)
        yield block if channel is None else _select_channel(block, channel)

    start = options.span.start
    overrun_seconds = 0.0
    # An end without a start is only an upper bound: NeMo's durations are often placeholders.
    if audio_slice.start is not None:
        overrun_seconds = (audio_slice.end or 0) - start - sample_count / SAMPLE_RATE
    if not sample_count or overrun_seconds > MAX_SLICE_OVERRUN_SECONDS:
        cause = "is damaged, and ends" if options.corrupt_spans else "ends"
        raise AudioError(
            f"{cause} before the part from {start:g} s to {audio_slice.end or 'its end'} that a "
            "row requests; give the row's times in seconds of this file"
        )


def _select_channel(block: Samples, channel: int) -> Samples:
    """Return `channel` of `block`, or zeros where a concatenated file has fewer channels."""
    return block[:, channel : channel + 1].sum(axis=1, keepdims=True)


def _validate_and_scale_samples(samples: Samples) -> None:
    """Scale `samples` into [-1, 1] in place, because hours of audio fill much of the memory."""
    if not samples.size:
        raise AudioError("contains no samples")
    peak = float(np.maximum(samples.max(), -samples.min()))
    if not np.isfinite(peak):
        raise AudioError("contains NaN or infinite samples; fix the step that produced it")
    samples /= max(1, peak)


def _report_corrupt_spans(
    name: str, options: AudioReadOptions, corrupt_spans: list[Span] | None
) -> None:
    """Log the corrupt spans of `options`, and append them to `corrupt_spans` in result time."""
    spans = _merge_corrupt_spans(options.corrupt_spans, options.span)
    if not spans:
        return
    if corrupt_spans is not None:
        offset = options.span.start
        corrupt_spans.extend(Span(span.start - offset, span.end - offset) for span in spans)
    logged_spans = spans[:MAX_LOGGED_SPAN_COUNT]
    times = ", ".join(f"{span.start:.2f} to {span.end:.2f} s" for span in logged_spans)
    if len(spans) > len(logged_spans):
        times += f" and {len(spans) - len(logged_spans)} more times"
    log.warning("%s: damaged from %s; any words there are lost", name, times)


def _merge_corrupt_spans(spans: Iterable[Span], bounds: Span) -> list[Span]:
    """Clip `spans` to `bounds`, and merge those that are less than MAX_JITTER_SECONDS apart."""
    merged_spans: list[Span] = []
    for span in sorted(spans):
        clipped_end = min(span.end, bounds.end)
        if merged_spans and span.start < merged_spans[-1].end + MAX_JITTER_SECONDS:
            previous_span = merged_spans[-1]
            merged_spans[-1] = Span(previous_span.start, max(previous_span.end, clipped_end))
        elif span.start < bounds.end and span.end > bounds.start:
            merged_spans.append(Span(max(span.start, bounds.start), clipped_end))
    return merged_spans
