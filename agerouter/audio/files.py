"""Decoding of an audio or video file in any format, with PyAV."""

import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import av

from agerouter.audio.stream_decoder import REEXPORT_ADVICE, AudioReadOptions, AudioStreamDecoder
from agerouter.errors import AudioError
from agerouter.types.span import Samples

# Only the suffix identifies telephone audio without a header. The values are FFmpeg's formats.
RAW_FORMATS = {".ul": "mulaw", ".ulaw": "mulaw", ".mulaw": "mulaw", ".al": "alaw", ".alaw": "alaw"}
RAW_SAMPLE_RATE = 8000  # Hz
# A file with one of those suffixes may nevertheless have a WAV, AU or SPHERE header.
HEADER_SIGNATURES = (b"RIFF", b".snd", b"NIST")
AUDIO_SUFFIXES = {
    ".3gp", ".aac", ".aif", ".aiff", ".amr", ".au", ".avi", ".caf", ".flac", ".gsm", ".m4a", ".m4b",
    ".mka", ".mkv", ".mov", ".mp2", ".mp3", ".mp4", ".mpeg", ".mpg", ".mpga", ".oga", ".ogg",
    ".opus", ".sph", ".wav", ".webm", ".wma", ".wmv", *RAW_FORMATS,
}  # fmt: skip
# PyAV 18 needs this argument for tags that are not UTF-8. PyAV 19 accepts them, and rejects it.
METADATA_OPTIONS: dict[str, Any] = (
    {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
)
# With no protocol allowed, a playlist cannot make FFmpeg open other files or URLs.
NO_PROTOCOL_OPTIONS = {"protocol_whitelist": "none"}


def has_audio_suffix(name: str) -> bool:
    """Return whether the text `name` ends in the suffix of an audio or video file."""
    return name.strip().lower().endswith(tuple(AUDIO_SUFFIXES))


def open_container(
    file: BinaryIO, format_name: str | None = None, **container_options: str
) -> av.container.InputContainer:
    """Open `file` with PyAV, without access to any other file or URL.

    Args:
        file: An object with a `read` method.
        format_name: The FFmpeg format, or None to detect it.
        **container_options: Further options for FFmpeg's demuxer.

    Raises:
        av.FFmpegError: `file` is not in a supported format.
    """
    container_options |= NO_PROTOCOL_OPTIONS
    return av.open(file, "r", format_name, container_options=container_options, **METADATA_OPTIONS)


def read_declared_duration(path: Path) -> float | None:
    """Return the duration in seconds from the header of `path`, or None if it is unavailable."""
    with (
        suppress(OSError, ValueError, av.FFmpegError),
        path.open("rb") as file,
        open_container(file) as container,
    ):
        return container.duration / av.time_base if container.duration else None
    return None


def decode_path(path: Path, options: AudioReadOptions) -> Iterator[Samples]:
    """Open `path` and decode it like `decode_file`. Any failure raises AudioError."""
    try:
        with path.open("rb") as file:
            yield from decode_file(file, options, RAW_FORMATS.get(path.suffix.lower()))
    except FileNotFoundError:
        raise AudioError("no such file; check the path") from None
    except IsADirectoryError:
        raise AudioError("this is a directory; name the audio files in it") from None
    except (OSError, ValueError) as error:
        raise AudioError(f"cannot be opened ({error})") from None


def decode_file(
    file: BinaryIO, options: AudioReadOptions | None = None, raw_format: str | None = None
) -> Iterator[Samples]:
    """Decode `file` from its current position, which is restored afterwards if it is seekable.

    Args:
        file: A binary file object.
        options: The span to decode, and the list that receives the corrupt spans.
        raw_format: A value of RAW_FORMATS, which applies if the file has no header.

    Yields:
        Blocks at SAMPLE_RATE, shaped (samples, channels), on the timeline that a player shows.

    Raises:
        AudioError: The file is empty, too long or too corrupt, or has no audio stream.
    """
    if not (hasattr(file, "seekable") and file.seekable()):
        file = io.BytesIO(file.read())
    start_offset = file.tell()
    try:
        # Demuxers seek to absolute offsets, so the audio must begin at offset 0.
        audio_file = io.BytesIO(file.read()) if start_offset else file
        yield from _decode_container(audio_file, options or AudioReadOptions(), raw_format)
    finally:
        file.seek(start_offset)


def _decode_container(
    file: BinaryIO, options: AudioReadOptions, raw_format: str | None
) -> Iterator[Samples]:
    signature = file.read(4)
    if not signature:
        raise AudioError("the file is empty; record or copy it again")
    file.seek(0)
    if signature in HEADER_SIGNATURES:
        raw_format = None
    container_options = {"sample_rate": str(RAW_SAMPLE_RATE)} if raw_format else {}
    try:
        with open_container(file, raw_format, **container_options) as container:
            if not container.streams.audio:
                raise AudioError("the file has no sound track; give a recording with audio")
            yield from AudioStreamDecoder(file, container, options).decode_blocks()
    except av.FFmpegError as error:
        raise AudioError(f"not audio, or damaged ({error.strerror}); {REEXPORT_ADVICE}") from None
