"""The record that describes a transcript format, and the options of its writer."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, NamedTuple

from agerouter.formats.lines import TranscriptLine, TranscriptSource

if TYPE_CHECKING:
    from agerouter.types.transcript import Transcript


class SubtitleOptions(NamedTuple):
    """The `whisper` command's options for subtitle layout. Each requires word timestamps."""

    highlight_words: bool = False
    max_line_width: int | None = None
    max_line_count: int | None = None
    max_words_per_line: int | None = None


class RenderOptions(NamedTuple):
    """What a writer needs besides the transcript.

    Attributes:
        subtitles: The layout of subtitles. By default, each segment is one cue.
        labels: The values of `--label`; see `format_speaker_label`.
        recording_name: The name of the audio file, without its suffix.
        media_path: The audio file, relative to the written file; None for standard input.
        media_offset: The time in the audio file, in seconds, at which the transcript starts.
        media_channel: The index of the file's only channel that was transcribed, if any.
    """

    subtitles: SubtitleOptions = SubtitleOptions()
    labels: Collection[str] = ()
    recording_name: str = "audio"
    media_path: PurePath | None = None
    media_offset: float = 0.0
    media_channel: int | None = None


@dataclass(frozen=True)
class TranscriptFormat:
    """A transcript format, with a function for each operation that it supports.

    Attributes:
        name: The value of `--output_format`, and the file suffix without its dot, in lower case.
        render: Returns a file's content.
        read_reference: Returns the lines of a reference transcript, for manifests.
        read_hypothesis: Returns the text of a recogniser's output, for `score`; or None if the
            file has this suffix but is not a transcript.
        reference_priority: Of a recording's reference files, the one with the highest priority is
            read. Formats with more metadata have higher values.
        hypothesis_priority: The same for a recording's hypothesis files.
        is_response_format: Whether the server offers `render` as a `response_format`.
        is_default: Whether `--output_format all` includes it.
    """

    name: str
    _: KW_ONLY
    render: Callable[[Transcript, RenderOptions], str] | None = None
    read_reference: Callable[[TranscriptSource], list[TranscriptLine]] | None = None
    read_hypothesis: Callable[[Path], str | None] | None = None
    reference_priority: int = 0
    hypothesis_priority: int = 0
    is_response_format: bool = True
    is_default: bool = True

    @property
    def suffix(self) -> str:
        """The file suffix, like ".srt"."""
        return f".{self.name}"
