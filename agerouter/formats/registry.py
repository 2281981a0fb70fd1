"""The registry of transcript formats.

To add a format, define a `TranscriptFormat` in a new module and list it in `TRANSCRIPT_FORMATS`.
The command line imports this module to print its help, so a format imports slow libraries only
inside its functions.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from agerouter.errors import AgeRouterError
from agerouter.formats import (
    chat,
    elan,
    plain_text,
    rttm,
    srt,
    table,
    textgrid,
    tsv,
    vtt,
    whisper_json,
)
from agerouter.formats.base import RenderOptions, TranscriptFormat
from agerouter.formats.lines import TranscriptLine, TranscriptSource

if TYPE_CHECKING:
    from agerouter.types.transcript import Transcript

# Output formats are listed and written in this order.
TRANSCRIPT_FORMATS: tuple[TranscriptFormat, ...] = (
    plain_text.PLAIN_TEXT_FORMAT,
    vtt.VTT_FORMAT,
    srt.SRT_FORMAT,
    tsv.TSV_FORMAT,
    whisper_json.JSON_FORMAT,
    rttm.RTTM_FORMAT,
    chat.CHAT_FORMAT,
    elan.ELAN_FORMAT,
    textgrid.TEXTGRID_FORMAT,
    table.CSV_FORMAT,
)


def find_format(name: str) -> TranscriptFormat | None:
    """Return the format called `name`, in any case, or None if there is none."""
    return next((entry for entry in TRANSCRIPT_FORMATS if entry.name == name.lower()), None)


def list_output_formats() -> tuple[str, ...]:
    """Return the names of the formats that can be written."""
    return tuple(entry.name for entry in TRANSCRIPT_FORMATS if entry.render)


def list_response_formats() -> tuple[str, ...]:
    """Return the names of the formats that the server offers as a `response_format`."""
    return tuple(
        entry.name for entry in TRANSCRIPT_FORMATS if entry.render and entry.is_response_format
    )


def list_reference_suffixes() -> tuple[str, ...]:
    """Return the suffixes of readable reference transcripts, by descending priority."""
    entries = sorted(TRANSCRIPT_FORMATS, key=lambda entry: -entry.reference_priority)
    return tuple(entry.suffix for entry in entries if entry.read_reference)


def list_hypothesis_suffixes() -> tuple[str, ...]:
    """Return the suffixes of readable hypothesis files, by descending priority."""
    entries = sorted(TRANSCRIPT_FORMATS, key=lambda entry: -entry.hypothesis_priority)
    return tuple(entry.suffix for entry in entries if entry.read_hypothesis)


def parse_output_formats(name: str) -> tuple[str, ...]:
    """Return the names of the formats that `--output_format name` selects.

    Raises:
        AgeRouterError: If `name` is neither an output format nor "all".
    """
    output_formats = list_output_formats()
    if name.lower() == "all":
        return tuple(
            entry.name for entry in TRANSCRIPT_FORMATS if entry.render and entry.is_default
        )
    if name.lower() not in output_formats:
        raise AgeRouterError(
            f"unknown output format {name!r}; choose from {', '.join(output_formats)}, all"
        )
    return (name.lower(),)


def render_transcript(
    transcript: Transcript, format_name: str, options: RenderOptions | None = None
) -> str:
    """Return the content of a file that holds `transcript` in one of `list_output_formats()`.

    Raises:
        ValueError: If the format `format_name` has no writer.
    """
    transcript_format = find_format(format_name)
    if transcript_format is None or transcript_format.render is None:
        raise ValueError(f"the transcript format {format_name!r} has no writer")
    return transcript_format.render(transcript, options or RenderOptions())


def read_reference(source: TranscriptSource) -> list[TranscriptLine]:
    """Return the lines of a reference transcript, whose suffix selects the format.

    Raises:
        ManifestError: If the file is malformed or ambiguous.
        ValueError: If the suffix is not one of `list_reference_suffixes()`.
    """
    transcript_format = find_format(source.path.suffix.removeprefix("."))
    if transcript_format is None or transcript_format.read_reference is None:
        raise ValueError(f"the suffix {source.path.suffix!r} has no reference reader")
    return transcript_format.read_reference(source)


def read_hypothesis(path: Path) -> str | None:
    """Return the text of one recording's hypothesis file, or None if `path` is another file.

    Raises:
        ManifestError: If the file is unreadable or malformed.
    """
    for transcript_format in TRANSCRIPT_FORMATS:
        if transcript_format.suffix == path.suffix and transcript_format.read_hypothesis:
            return transcript_format.read_hypothesis(path)
    return None
