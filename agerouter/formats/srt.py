"""SubRip subtitles (SRT)."""

import functools

from agerouter.formats.base import TranscriptFormat
from agerouter.formats.subtitles import read_subtitle_text, read_subtitles, render_subtitles

# Some SRT players display an entity literally, so only what could be markup is escaped.
SRT_MARKUP_PATTERN = r"<|(?<=--)>|&(?=#|\w+;|amp|lt|gt)|\{(?=\\)"

SRT_FORMAT = TranscriptFormat(
    "srt",
    render=functools.partial(render_subtitles, "srt", SRT_MARKUP_PATTERN),
    read_reference=read_subtitles,
    read_hypothesis=read_subtitle_text,
    reference_priority=20,
    hypothesis_priority=20,
)
