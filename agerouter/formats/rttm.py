"""RTTM files, which list speaker turns. They have no text."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from agerouter.errors import AudioError, ManifestError, escape_unprintable
from agerouter.formats.base import RenderOptions, TranscriptFormat
from agerouter.formats.text_files import read_lines
from agerouter.types.speaker_turn import SpeakerTurn

if TYPE_CHECKING:
    from agerouter.types.transcript import Transcript

MAX_WRITTEN_PAUSE_SECONDS = 0.5  # a longer pause between words ends a written turn
LINE_SYNTAX = "SPEAKER recording 1 start duration <NA> <NA> speaker <NA> <NA>"
IGNORED_RECORD_TYPES = {
    "SEGMENT", "NOSCORE", "NO_RT_METADATA", "LEXEME", "NON-LEX", "NON-SPEECH", "FILLER", "EDIT",
    "IP", "CB", "A/P", "SU", "SPKR-INFO",
}  # fmt: skip


@dataclass(frozen=True)
class RttmFile:
    """The speaker turns of the RTTM file at `path`, by recording name."""

    path: Path
    turns_by_recording: dict[str, list[SpeakerTurn]]

    def get_turns(self, audio: str | None, *, is_only_input: bool = True) -> list[SpeakerTurn]:
        """Return the turns of one recording, matched by path, file name or stem.

        Args:
            audio: The recording's path, or None if it has none.
            is_only_input: Whether no other recording is being transcribed. If so, and the RTTM
                file also has one recording, their names need not match.

        Raises:
            AudioError: If the file has no turns for `audio`.
        """
        audio_path = Path(audio or "")
        for name in (audio, audio_path.name, _format_field(audio_path.stem)):
            if name in self.turns_by_recording:
                return self.turns_by_recording[name]
        if is_only_input and len(self.turns_by_recording) == 1:
            return next(iter(self.turns_by_recording.values()))
        example_name = min(self.turns_by_recording)
        raise AudioError(
            f"{audio or 'audio'}: {self.path} has no turns for it; use the audio file's name "
            f"without its suffix as the recording name (one name there is {example_name!r})"
        )


def read_rttm(path: str | Path) -> RttmFile:
    """Read the SPEAKER records of the RTTM file at `path`.

    Raises:
        ManifestError: If the file is unreadable, has a malformed line, or has no turns.
    """
    turns_by_recording = defaultdict(list)
    for line_number, line in enumerate(read_lines(Path(path)), 1):
        fields = line.split()
        if not fields or fields[0].startswith((";", "#")):
            continue
        if fields[0].upper() in IGNORED_RECORD_TYPES:
            continue
        turn = _parse_turn(fields)
        if turn is None:
            raise ManifestError(
                f"{path}:{line_number}: cannot read {line.strip()!r}; "
                f"write '{LINE_SYNTAX}', in seconds"
            )
        turns_by_recording[fields[1]].append(turn)
    if not turns_by_recording:
        raise ManifestError(f"{path}: no turns; write a line for each, as '{LINE_SYNTAX}'")
    return RttmFile(Path(path), dict(turns_by_recording))


def _parse_turn(fields: Sequence[str]) -> SpeakerTurn | None:
    """Return the turn in a line's `fields`, or None if they are not a valid SPEAKER record."""
    if fields[0].upper() != "SPEAKER" or len(fields) < 8:
        return None
    try:
        start = float(fields[3].replace(",", "."))
        duration = float(fields[4].replace(",", "."))
    except ValueError:
        return None
    end = start + duration
    if start < 0 or duration < 0 or not math.isfinite(end):
        return None
    return SpeakerTurn(start, end, fields[7])


def list_speech_turns(transcript: Transcript) -> list[SpeakerTurn]:
    """Return the runs of each speaker's words, or of segments where words have no times."""
    turns: list[SpeakerTurn] = []
    last_indices: dict[str, int] = {}  # by speaker, as the channels of a call overlap
    for segment in transcript.segments:
        speaker = str(segment.speaker)
        for item in segment.words or [segment]:
            index = last_indices.get(speaker)
            is_latest = index == len(turns) - 1 or segment.channel is not None
            if (
                index is not None
                and is_latest
                and item.start - turns[index].end <= MAX_WRITTEN_PAUSE_SECONDS
            ):
                turns[index] = turns[index]._replace(end=max(item.end, turns[index].end))
            else:
                last_indices[speaker] = len(turns)
                turns.append(SpeakerTurn(item.start, item.end, speaker))
    return sorted(turns)


def render_rttm(transcript: Transcript, options: RenderOptions) -> str:
    """Return a SPEAKER record for each of the spoken turns of `transcript`."""
    recording_name = _format_field(options.recording_name)
    return "".join(
        f"SPEAKER {recording_name} 1 {start:.3f} {end - start:.3f} <NA> <NA> "
        f"{_format_field(speaker)} <NA> <NA>\n"
        for start, end, speaker in list_speech_turns(transcript)
    )


def _format_field(text: str) -> str:
    """Return `text` as one field: white space separates the fields of a record."""
    return escape_unprintable("_".join(text.split()))


# It is not a default, as a recording often has a reference RTTM file of the same name.
RTTM_FORMAT = TranscriptFormat("rttm", render=render_rttm, is_default=False)
