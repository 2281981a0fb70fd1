"""WebVTT subtitles."""

import functools
from pathlib import Path

from agerouter.errors import ManifestError
from agerouter.formats.base import TranscriptFormat
from agerouter.formats.lines import TranscriptLine, TranscriptSource
from agerouter.formats.subtitles import (
    has_vtt_header,
    read_subtitle_text,
    read_subtitles,
    render_subtitles,
)
from agerouter.formats.text_files import read_lines

VTT_MARKUP_PATTERN = r"[&<>]"


def read_vtt(source: TranscriptSource) -> list[TranscriptLine]:
    """Check the file's header, and return a line for each speaker of each cue."""
    _require_header(source.path)
    return read_subtitles(source)


def read_vtt_text(path: Path) -> str:
    """Check the file's header, and return the text of its cues."""
    _require_header(path)
    return read_subtitle_text(path)


def _require_header(path: Path) -> None:
    if not has_vtt_header(read_lines(path)):
        raise ManifestError(f"{path}: not a valid .vtt file, as its first line is not WEBVTT")


VTT_FORMAT = TranscriptFormat(
    "vtt",
    render=functools.partial(render_subtitles, "vtt", VTT_MARKUP_PATTERN),
    read_reference=read_vtt,
    read_hypothesis=read_vtt_text,
    reference_priority=30,
    hypothesis_priority=10,
)
