"""Plain text: typed transcripts, word processors' and meeting tools' exports, and label tracks."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from agerouter.errors import ManifestError
from agerouter.formats.base import TranscriptFormat
from agerouter.formats.lines import TranscriptLine, TranscriptSource
from agerouter.formats.markup import BRACKETED_CLOCK, CLOCK
from agerouter.formats.speaker_labels import (
    CLAUSE_WORD,
    NUMBERED_SPEAKER,
    LabelKind,
    TextRow,
    assign_speakers,
    classify_label,
    split_label,
)
from agerouter.formats.subtitles import TIMING_LINE, read_subtitles
from agerouter.formats.text_files import parse_time, read_lines
from agerouter.formats.whisper_result import render_with_whisper

LEADING_CLOCK = re.compile(rf"({CLOCK})(?: ?[-\u2013]+>? ?{CLOCK})?(?:\s+[-\u2013]\s+|:?\s+|$)")
TRAILING_CLOCK = re.compile(rf"(.{{1,60}}?),?\s+{CLOCK}:?")
BRACKETED_NAME_AND_CLOCK = re.compile(rf"^(\[[^][]+\]) {CLOCK}$")  # as Zoom saves captions
TIME_CELL = re.compile(rf"{CLOCK}|\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?")
# A label track that was saved with another separator than a tab. "3.5 4.5" is speech.
SEPARATED_TIMES = re.compile(r'(?!\d+\.\d\d? )"?(\d+\.\d+)"?[ ,;|]+"?(\d+\.\d+)"?[ ,;|]+')
HEADING = re.compile(
    r"audio file|transcript(?:ion)?(?:(?: of| for| ?[:\u2013-]| \d).*)?|.{0,40} transcript(?:ion)?"
    r"|(?:title|date|duration|length|location|participants|speakers|transcriber|transcribed by"
    r"|file(?: ?name)?|recording|recorded|session|language) ?:.*|[\d./-]{8,10}|[=_*-]{3,}",
    re.IGNORECASE,
)
SENTENCE_END = re.compile(r"[.?!,\u2026\u3002\uff01\uff1f][\"'\u201d\u2019]?$")
NAME_KINDS = (LabelKind.SPEAKER, LabelKind.NAME)


def read_plain_text(source: TranscriptSource) -> list[TranscriptLine]:
    """Return the lines of speech. Only a label track or subtitles saved as text have times.

    Raises:
        ManifestError: If a line could be either speech or a title, speaker or timestamp.
    """
    path = source.path
    lines = [
        TranscriptLine(text.strip(), line_number=line_number)
        for line_number, text in enumerate(read_lines(path), 1)
        if text.strip()
    ]
    if any(TIMING_LINE.fullmatch(line.text) for line in lines):
        return read_subtitles(source)
    lines = _remove_headings(lines)
    rows = _read_label_track(path, lines) or _read_rows(path, lines)
    return assign_speakers(path, rows)


def read_verbatim_text(path: Path) -> str:
    """Return the content of `path`, including any labels and timestamps."""
    return "".join(read_lines(path))


def _remove_headings(lines: list[TranscriptLine]) -> list[TranscriptLine]:
    """Return `lines` without the headings above the speech, and without a tool's last line."""
    from agerouter.audio.files import has_audio_suffix

    texts = [line.text for line in lines]
    start = 0
    # In any language, Word writes a heading, the audio file's name, a heading and a timestamp.
    if len(texts) > 3 and has_audio_suffix(texts[1]) and LEADING_CLOCK.match(texts[3]):
        start = 2 if LEADING_CLOCK.match(texts[2]) else 3
    while start < len(texts) and _is_heading(texts[start]):
        start += 1
    has_footer = bool(texts) and texts[-1].startswith("Transcribed by ")
    return lines[start : -1 if has_footer else None]


def _is_heading(text: str) -> bool:
    from agerouter.audio.files import has_audio_suffix

    is_sentence = SENTENCE_END.search(text) or any(map(CLAUSE_WORD.fullmatch, text.split()))
    return not is_sentence and (has_audio_suffix(text) or bool(HEADING.fullmatch(text)))


def _read_label_track(path: Path, lines: Sequence[TranscriptLine]) -> list[TextRow]:
    """Read tab-separated times and text, as Audacity, ELAN and Praat export them.

    Returns no rows if most lines have another shape.
    """
    # Audacity writes a label's frequency range on a line that starts with a backslash.
    lines = [line for line in lines if not line.text.startswith("\\\t")]
    parsed_lines = list(map(_parse_track_line, lines))
    rows = [split_label(line) for line in parsed_lines if line]
    other_lines = [line for line, parsed in zip(lines, parsed_lines, strict=True) if not parsed]
    if len(rows) < len(other_lines) or not rows:
        return []
    if parsed_lines[0] is None and not re.search(r"\d[.,:]\d|[.?!]$", lines[0].text):
        del other_lines[0]  # a title, or the names of the columns
    if other_lines:
        raise ManifestError(
            f"{path}:{other_lines[0].line_number}: this line has no start and end, unlike the "
            "others; write it as start, end and text, separated by tabs"
        )
    return rows


def _parse_track_line(line: TranscriptLine) -> TranscriptLine | None:
    """Return the line's text, speaker and times, or None if it does not have two times."""
    text = line.text
    match = SEPARATED_TIMES.match(text)
    if match:
        text = "\t".join([*match.groups(), text[match.end() :]])
    cells = [cell.strip().strip('"') for cell in text.split("\t")]
    if len(cells) == 2:  # a label without text
        cells.append("")
    elif len(cells) > 2 and len(_select_time_cells(cells[:-1])) == 1:
        cells.insert(1, cells.pop())  # Praat's table has the end time last
    times = _select_time_cells(cells[:-1])
    if len(times) < 2:
        return None
    speaker = next((cell for cell in cells[:-1] if cell and cell not in times), None)
    line = replace(line, text=cells[-1], speaker=speaker)
    # ELAN writes each time as a clock and in seconds. Integers may be milliseconds.
    clocks = [time for time in times if ":" in time]
    times = clocks if len(clocks) > 1 else times
    if all(map(str.isdecimal, times)):
        return line
    return replace(line, start=parse_time(times[0]), end=parse_time(times[1]))


def _select_time_cells(cells: Sequence[str]) -> list[str]:
    return [cell for cell in cells if TIME_CELL.fullmatch(cell)]


def _read_rows(path: Path, lines: Sequence[TranscriptLine]) -> list[TextRow]:
    """Remove timestamps, and find the labels, which may stand on a line of their own."""
    timestamps = _match_timestamps(path, lines)
    is_marked = []
    rows: list[TextRow] = []
    for index, (line, timestamp) in enumerate(zip(lines, timestamps, strict=True)):
        text = line.text[timestamp.end() :] if timestamp else line.text
        text = BRACKETED_CLOCK.sub(" ", text).strip(" ")
        text = BRACKETED_NAME_AND_CLOCK.sub(r"\1:", text)
        row = split_label(replace(line, text=text))
        has_timestamp = bool(timestamp or BRACKETED_CLOCK.search(line.text))
        is_followed_by_text = index + 1 < len(lines) and not (
            timestamps[index + 1] or BRACKETED_CLOCK.match(lines[index + 1].text)
        )
        if not row.label and is_followed_by_text:
            follows_timestamp = index > 0 and timestamps[index - 1] and not rows[-1].line.text
            name = _find_header_name(text, has_timestamp=bool(has_timestamp or follows_timestamp))
            row = replace(row, label=name)
        is_name = bool(row.label) and classify_label(row.label) in NAME_KINDS
        is_marked.append(has_timestamp or is_name)
        rows.append(row)
    _check_title(path, rows, is_marked)
    _check_standalone_names(path, rows)
    return [row for row in rows if row.line.text]


def _match_timestamps(path: Path, lines: Sequence[TranscriptLine]) -> list[re.Match[str] | None]:
    """Match the clock that starts each line, unless it is a spoken time, as in "10:30 is fine"."""
    matches = [LEADING_CLOCK.match(line.text) for line in lines]
    clocks = [match[1] for match in matches if match]
    has_machine_format = any(re.match(r"0|\d+:\d\d[:.,]", clock) for clock in clocks)
    if has_machine_format:
        return matches
    if len(clocks) < 2 or 2 * len(clocks) < len(lines) or matches[0] is None:
        return [None] * len(lines)
    remainder = lines[0].text[matches[0].end() :]
    if (
        remainder
        and not split_label(TranscriptLine(remainder)).label
        and not _is_standalone_name(remainder)
    ):
        raise ManifestError(
            f"{path}:{lines[0].line_number}: {clocks[0]!r} could be a timestamp or speech; "
            "put timestamps in [brackets], or write spoken times in words"
        )
    return matches


def _find_header_name(text: str, *, has_timestamp: bool) -> str:
    """Return the name on a line like "Ann 0:09", "00:00:09 Ann" or "Speaker 1", or else ""."""
    trailing_clock = TRAILING_CLOCK.fullmatch(text)
    if trailing_clock:
        text = trailing_clock[1]
    elif not has_timestamp:
        return text if NUMBERED_SPEAKER.fullmatch(text) else ""
    return text if _is_standalone_name(text) else ""


def _is_standalone_name(text: str) -> bool:
    is_mixed_case = not text.isupper() or len(text.split()) <= 2
    return is_mixed_case and not SENTENCE_END.search(text) and classify_label(text) in NAME_KINDS


def _check_title(path: Path, rows: Sequence[TextRow], is_marked: Sequence[bool]) -> None:
    """Reject an unpunctuated first line above a transcript whose turns have labels or times."""
    if len(rows) < 3 or is_marked[0] or rows[0].label or SENTENCE_END.search(rows[0].line.text):
        return
    if is_marked.count(True) >= 2:
        raise ManifestError(
            f"{path}:{rows[0].line.line_number}: {rows[0].line.text[:80]!r} could be a title or "
            "speech; put a title in [brackets], or give speech a speaker or a full stop"
        )


def _check_standalone_names(path: Path, rows: Sequence[TextRow]) -> None:
    """Reject a transcript in which every second line could be a speaker's name without a colon."""
    texts = [row.line.text for row in rows]
    names = texts[::2]
    if len(texts) < 4 or any(row.label for row in rows) or not all(map(_is_standalone_name, names)):
        return
    if not any(map(_is_standalone_name, texts[1::2])):
        raise ManifestError(
            f"{path}:{rows[0].line.line_number}: {names[0]!r} could be a speaker or speech; "
            "put a colon after each speaker, or a full stop after speech"
        )


PLAIN_TEXT_FORMAT = TranscriptFormat(
    "txt",
    render=functools.partial(render_with_whisper, "txt"),
    read_reference=read_plain_text,
    read_hypothesis=read_verbatim_text,
    reference_priority=10,
    hypothesis_priority=40,
    is_response_format=False,  # the server's "text" follows OpenAI's API instead
)
