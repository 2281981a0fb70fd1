"""What SRT and WebVTT share. One parser reads both, as editors mix their conventions."""

from __future__ import annotations

import html
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from agerouter.errors import ManifestError
from agerouter.formats.base import RenderOptions
from agerouter.formats.lines import TranscriptLine, TranscriptSource, divide_span
from agerouter.formats.markup import TAG, UNCLEAR
from agerouter.formats.speaker_labels import assign_speakers, split_label
from agerouter.formats.text_files import read_lines
from agerouter.formats.whisper_result import render_with_whisper

if TYPE_CHECKING:
    from agerouter.types.transcript import Transcript

TIMESTAMP = r"(?:\d{1,4}:)?\d{1,4}:[0-5]?\d(?:[.,]\d+)?|\d+:\d\d:\d\d:\d{3}"
ARROW = r"[-\u2013\u2014]{1,3} ?>|\u2192"
TIMING_LINE = re.compile(rf"({TIMESTAMP})\s*(?:{ARROW})\s*({TIMESTAMP})(?:\s+[\w-]+:\S+)*")
# What is left of a timing line after a typing error.
MALFORMED_TIMING_LINE = re.compile(
    rf"\S*\d:\d\S*\s*(?:{ARROW}).*|.*(?:{ARROW})\s*\d+:\d.*|\d+:\d\d:\d\d[.,]\d+(?:\W+[\d:.,]+)?"
)
VTT_METADATA = re.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)(?:\s|$)")
VOICE_TAG = re.compile(r"<v(?:\.[^\s<>]*)?\s+([^<>]+)>")
RUBY_TEXT = re.compile(r"<(r[tp])\b[^<>]*>[^<]*(?:</\1>)?")
INLINE_TIMESTAMP = re.compile(r"<\d[\d:.]+>")
MAX_ROLLING_GAP = 0.05  # seconds between two cues that scroll
ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", "{": "&#123;"}
# Whisper's writer measures line widths, so it is given one Unicode noncharacter for each entity.
PLACEHOLDERS = {character: chr(0xFDD0 + index) for index, character in enumerate(ENTITIES)}
ENTITIES_BY_PLACEHOLDER = {ord(PLACEHOLDERS[key]): entity for key, entity in ENTITIES.items()}


@dataclass(frozen=True)
class SubtitleCue:
    """One cue of a subtitle file, with its times in seconds."""

    start: float
    end: float
    rows: list[tuple[int, str]]  # the line number and the text, with its tags

    @property
    def untagged_rows(self) -> list[str]:
        return [" ".join(TAG.sub("", text).split()) for _, text in self.rows]


def render_subtitles(
    format_name: str,
    markup_pattern: str,
    transcript: Transcript,
    options: RenderOptions,
) -> str:
    """Return subtitles in which each character that matches `markup_pattern` is an entity.

    The other parameters are those of `render_with_whisper`.
    """

    def insert_placeholders(text: str) -> str:
        return re.sub(markup_pattern, lambda match: PLACEHOLDERS[match[0]], text)

    content = render_with_whisper(format_name, transcript, options, insert_placeholders)
    return content.translate(ENTITIES_BY_PLACEHOLDER)


def read_subtitles(source: TranscriptSource) -> list[TranscriptLine]:
    """Return a line for each speaker of each cue of `source`.

    Raises:
        ManifestError: If a cue is malformed, or a label could be either a speaker or speech.
    """
    rows = []
    cues = []
    for cue in _read_cues(source.path):
        for index, line in enumerate(_split_voices(cue)):
            rows.append(split_label(line, starts_block=index == 0))
            cues.append(cue)
    lines = []
    labelled_lines = zip(cues, assign_speakers(source.path, rows), strict=True)
    for cue, pairs in itertools.groupby(labelled_lines, lambda pair: pair[0]):
        turns = _join_turns([line for _, line in pairs if line.text.strip()])
        if turns:
            lines += divide_span(turns, cue.start, cue.end) if cue.end > cue.start else turns
    return lines


def read_subtitle_text(path: Path) -> str:
    """Return the text of every cue once, without tags.

    Raises:
        ManifestError: If a cue is malformed.
    """
    texts = []
    for cue in _read_cues(path):
        texts += [line.text for line in _split_voices(cue)]
    return " ".join(texts)


def has_vtt_header(texts: Sequence[str]) -> bool:
    """Return whether the first non-empty line in `texts` starts with WEBVTT."""
    first_text = next(filter(None, map(str.strip, texts)), "")
    return first_text.startswith("WEBVTT")


def _read_cues(path: Path) -> list[SubtitleCue]:
    """Return the cues with text, without the repeats of highlighting and of rolling captions."""
    texts = [text.strip() for text in read_lines(path)]
    cues = _parse_cues(path, texts, is_vtt=has_vtt_header(texts))
    cues = [cue for cue in cues if any(cue.untagged_rows)]
    return _remove_rolling_repeats(_merge_highlighted_cues(path, cues))


def _parse_cues(path: Path, texts: Sequence[str], *, is_vtt: bool) -> list[SubtitleCue]:
    cues: list[SubtitleCue] = []
    in_metadata = False
    preamble = list(itertools.takewhile(lambda text: not TIMING_LINE.fullmatch(text), texts))
    is_numbered = next(filter(None, reversed(preamble)), "").isdecimal()
    for index, text in enumerate(texts):
        line_number = index + 1
        starts_block = index == 0 or not texts[index - 1]
        if starts_block:
            in_metadata = is_vtt and bool(VTT_METADATA.match(text))
        timing = TIMING_LINE.fullmatch(text)
        if timing:
            start, end = map(_parse_timestamp, timing.groups())
            if end < start:
                raise ManifestError(
                    f"{path}:{line_number}: the cue ends before it starts; correct its times"
                )
            cues.append(SubtitleCue(start, end, []))
            in_metadata = False
        elif not text or in_metadata:
            continue
        elif MALFORMED_TIMING_LINE.fullmatch(text[:200]):
            raise ManifestError(
                f"{path}:{line_number}: cannot read {text[:80]!r} as a cue's times; "
                "write them like 00:00:01,000 --> 00:00:02,500"
            )
        elif _is_identifier(texts, index, is_vtt=is_vtt, is_numbered=is_numbered):
            continue
        elif cues and starts_block and text.isdecimal() and _has_text_after(texts, index):
            raise ManifestError(f"{path}:{line_number}: cue {text} has no times; add them")
        elif cues:
            cues[-1].rows.append((line_number, text))
        elif text.endswith((".", "?", "!")):  # anything else above the first cue is a title
            raise ManifestError(f"{path}:{line_number}: text before the first cue; give it times")
    return cues


def _has_text_after(texts: Sequence[str], index: int) -> bool:
    following_text = texts[index + 1] if index + 1 < len(texts) else ""
    return bool(following_text) and not MALFORMED_TIMING_LINE.fullmatch(following_text[:200])


def _is_identifier(texts: Sequence[str], index: int, *, is_vtt: bool, is_numbered: bool) -> bool:
    """Return whether the line at `index` is the number or name of the cue whose times follow."""
    following_texts = texts[index + 1 : index + 3]
    if not TIMING_LINE.fullmatch(next(filter(None, following_texts), "")):
        return False
    is_number = texts[index].rstrip(".").isdecimal()
    starts_block = index == 0 or not texts[index - 1]
    if starts_block and following_texts[0]:
        return is_vtt or is_number
    # The file has no empty line between its cues, or one after every line.
    return is_number and is_numbered and (starts_block or bool(following_texts[0]))


def _parse_timestamp(text: str) -> float:
    text = re.sub(r":(\d{3})$", r".\1", text.replace(",", "."))
    fields = reversed(text.split(":"))
    return round(sum(float(field) * 60**power for power, field in enumerate(fields)), 3)


def _merge_highlighted_cues(path: Path, cues: Sequence[SubtitleCue]) -> list[SubtitleCue]:
    """Merge the cues that repeat one subtitle while the underline moves through its words."""
    if not any(
        before.untagged_rows == after.untagged_rows
        and _find_underline(before) != _find_underline(after)
        for before, after in itertools.pairwise(cues)
    ):
        return list(cues)
    merged_cues: list[SubtitleCue] = []
    previous_offset = -1
    for cue in cues:
        offset = _find_underline(cue)
        is_same_text = bool(merged_cues) and merged_cues[-1].untagged_rows == cue.untagged_rows
        if is_same_text and (offset < 0 or offset > previous_offset):
            merged_cues[-1] = replace(merged_cues[-1], end=cue.end)
            previous_offset = max(offset, previous_offset)
            continue
        if offset > max(previous_offset, 0) and merged_cues:
            raise ManifestError(
                f"{path}:{cue.rows[0][0]}: this highlighted cue differs from the one before it; "
                "correct every copy of the subtitle, or transcribe without --highlight_words"
            )
        merged_cues.append(cue)
        previous_offset = offset
    return merged_cues


def _find_underline(cue: SubtitleCue) -> int:
    """Return the character offset of the cue's underline, or -1."""
    return " ".join(text for _, text in cue.rows).find("<u>")


def _remove_rolling_repeats(cues: Sequence[SubtitleCue]) -> list[SubtitleCue]:
    """Remove the rows that a cue of scrolling captions carries over from the previous cue.

    A file scrolls only if most of its cues with several rows do so. A repeat elsewhere is speech.
    """
    overlaps = [0, *itertools.starmap(_count_repeated_rows, itertools.pairwise(cues))]
    scrolls = [count > 0 for cue, count in zip(cues, overlaps, strict=False) if len(cue.rows) > 1]
    rows = itertools.chain.from_iterable(cue.rows for cue in cues)
    has_word_times = any(INLINE_TIMESTAMP.search(text) for _, text in rows)
    min_scroll_count = 1 if has_word_times else 2
    if scrolls.count(True) < max(min_scroll_count, len(scrolls) / 2):
        return list(cues)
    trimmed_cues = (
        replace(cue, rows=cue.rows[count:]) for cue, count in zip(cues, overlaps, strict=True)
    )
    return [cue for cue in trimmed_cues if cue.rows]


def _count_repeated_rows(previous: SubtitleCue, cue: SubtitleCue) -> int:
    if cue.start - previous.end > MAX_ROLLING_GAP:
        return 0
    previous_rows = previous.untagged_rows
    rows = cue.untagged_rows
    max_count = min(len(previous_rows), max(1, len(rows) - 1))
    counts = (count for count in range(max_count, 0, -1) if previous_rows[-count:] == rows[:count])
    return next(counts, 0)


def _split_voices(cue: SubtitleCue) -> Iterator[TranscriptLine]:
    """Yield an untimed line without tags for each row, and for each voice within a row."""
    for line_number, row_text in cue.rows:
        first_text, *tagged_parts = VOICE_TAG.split(RUBY_TEXT.sub("", row_text))
        for voice, text in [(None, first_text), *itertools.batched(tagged_parts, 2)]:
            text = re.sub(r"<br ?/?>|\\N", " ", text or "")
            text = TAG.sub(lambda tag: tag[0] if UNCLEAR.match(tag[0]) else "", text)
            if voice or text.strip():
                speaker = voice and html.unescape(voice).strip()
                yield TranscriptLine(html.unescape(text), speaker=speaker, line_number=line_number)


def _join_turns(lines: Sequence[TranscriptLine]) -> list[TranscriptLine]:
    """Join the consecutive rows of one speaker."""
    turns = []
    for _, group in itertools.groupby(lines, lambda line: (line.speaker, line.channel, line.group)):
        turn_lines = list(group)
        turns.append(replace(turn_lines[0], text=" ".join(line.text for line in turn_lines)))
    return turns
