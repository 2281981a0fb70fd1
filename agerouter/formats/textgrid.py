"""Praat's TextGrid, in its long and short text forms."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from agerouter.errors import ManifestError
from agerouter.formats.base import RenderOptions, TranscriptFormat
from agerouter.formats.lines import TranscriptLine, TranscriptSource
from agerouter.formats.participants import TimedText, list_participants
from agerouter.formats.text_files import read_lines
from agerouter.formats.tiers import UTTERANCE_TIER_SUFFIX, WORD_TIER_SUFFIX, Tier, select_speech

if TYPE_CHECKING:
    from agerouter.types.transcript import Transcript

# Both forms are a sequence of strings and free-standing numbers. All other text is a comment.
TOKEN = re.compile(
    r'"(?P<string>(?:[^"]++|"")*+)"'
    r"|(?<![^\s=])(?P<number>[-+]?+\.?\d[\d.]*+(?:[eE][-+]?\d+)?)(?!\S)"
    r"|!.*"
)


def read_textgrid(source: TranscriptSource) -> list[TranscriptLine]:
    """Return the lines of the speech tiers of `source`.

    Raises:
        ManifestError: If the file is malformed, or its speech tiers are ambiguous.
    """
    return select_speech(source, list(_parse_tiers(source.path)))


def _parse_tiers(path: Path) -> Iterator[Tier]:
    """Yield the interval tiers. Point tiers have no durations, and are skipped."""
    content = path.read_bytes()
    # Praat saves text that is not ASCII as UTF-16.
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    file_text = content.decode("utf-16") if is_utf16 else "".join(read_lines(path))
    tokens = _TokenReader(path, file_text)
    tokens.read_string()  # the file type
    tokens.read_string()  # the object class
    tokens.read_span()
    for _ in range(int(tokens.read_number())):
        tier_class = tokens.read_string()
        name = tokens.read_string()
        tokens.read_span()
        lines = []
        for _ in range(int(tokens.read_number())):
            if tier_class == "IntervalTier":
                start, end = tokens.read_span()
                line_number = tokens.line_number
                text = tokens.read_string()
                lines.append(TranscriptLine(text, max(0.0, start), end, line_number=line_number))
            else:
                tokens.read_number()
                tokens.read_string()
        if tier_class == "IntervalTier":
            yield Tier(name, lines)
    tokens.require_end()


class _TokenReader:
    """Reads the strings and numbers of a TextGrid in order, and tracks the line number."""

    def __init__(self, path: Path, text: str) -> None:
        self.line_number = 1  # of the token that was read last
        self._path = path
        self._text = text
        self._offset = 0
        self._matches = (match for match in TOKEN.finditer(text) if match.lastgroup)

    def read_string(self) -> str:
        return self._read_token("string").replace('""', '"')

    def read_number(self) -> float:
        return float(self._read_token("number"))

    def read_span(self) -> tuple[float, float]:
        return self.read_number(), self.read_number()

    def require_end(self) -> None:
        if self._read_next_match():
            raise self._create_error("more intervals or tiers than its 'size' says")

    def _read_token(self, kind: str) -> str:
        match = self._read_next_match()
        if match is None or match.lastgroup != kind:
            raise self._create_error(f"expected a {kind}")
        return match[kind]

    def _read_next_match(self) -> re.Match[str] | None:
        match = next(self._matches, None)
        if match:
            self.line_number += self._text.count("\n", self._offset, match.start())
            self._offset = match.start()
        return match

    def _create_error(self, cause: str) -> ManifestError:
        return ManifestError(
            f"{self._path}: not a valid TextGrid at line {self.line_number} ({cause}); "
            "save it again from Praat as a text file"
        )


def render_textgrid(transcript: Transcript, options: RenderOptions) -> str:
    """Return a TextGrid with a tier of utterances and one of words for each speaker."""
    from praatio.utilities.textgrid_io import getTextgridAsStr

    items_by_tier: dict[str, Sequence[TimedText]] = {}
    for participant in list_participants(transcript, options):
        items_by_tier[participant.name + UTTERANCE_TIER_SUFFIX] = participant.utterances
        if participant.words:
            items_by_tier[participant.name + WORD_TIER_SUFFIX] = participant.words
    last_ends = [items[-1].end_ms / 1000 for items in items_by_tier.values()]
    bounds = {"xmin": 0, "xmax": max(options.media_offset + transcript.duration, 0.001, *last_ends)}
    tiers = []
    for name, items in (items_by_tier or {"speech": []}).items():  # Praat needs a tier
        entries = [(item.start_ms / 1000, item.end_ms / 1000, item.text) for item in items]
        tiers.append({"class": "IntervalTier", "name": name, "entries": entries, **bounds})
    return getTextgridAsStr({"tiers": tiers, **bounds}, "long_textgrid", includeBlankSpaces=True)


TEXTGRID_FORMAT = TranscriptFormat(
    "textgrid",
    render=render_textgrid,
    read_reference=read_textgrid,
    reference_priority=40,
    is_response_format=False,
    is_default=False,
)
