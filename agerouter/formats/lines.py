"""The record that every transcript reader returns, and the completion of missing times."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from agerouter.types.age import AgeGroup

MIN_SECONDS_PER_WORD = 0.1  # a gap shorter than this cannot hold an untimed line
MAX_DIVIDED_SECONDS = 10.0  # in a longer span, times estimated from text length are too inexact


@dataclass(frozen=True)
class TranscriptLine:
    """One line of a reference transcript, with its times and its speaker's labels, if any."""

    text: str  # may hold markup
    start: float | None = None  # seconds
    end: float | None = None
    speaker: str | None = None
    line_number: int | None = None
    channel: int | None = None
    group: AgeGroup | None = None
    default_group: AgeGroup | None = None  # from a role; any explicit age or group overrides it
    age: str | None = None
    sex: str | None = None
    language: str | None = None  # of this line; it overrides the manifest's
    default_language: str | None = None  # of the file or speaker; the manifest's overrides it
    is_subject: bool = True  # False if the manifest's age and sex describe another participant

    @property
    def midpoint(self) -> float:
        """The middle of the line in seconds, or its start if it has no end."""
        start = self.start or 0.0
        return (start + (self.end or start)) / 2


@dataclass(frozen=True)
class TranscriptSource:
    """A transcript file, with the context that its reader needs."""

    path: Path
    audio_name: str = ""  # the file name of the recording
    tier_names: Sequence[str] = ()  # the tiers that hold speech; empty to select them by name
    seen_tier_names: set[str] = field(default_factory=set)  # the reader adds them, casefolded


def complete_times(lines: Sequence[TranscriptLine]) -> list[TranscriptLine]:
    """Give each run of untimed lines the gap between its neighbours. No text is dropped.

    If the gap is too short, the run shares a neighbour's span. A last run has no end. Lines are
    returned unchanged if none has a time.
    """
    if all(line.start is None and line.end is None for line in lines):
        return list(lines)
    runs = list(_group_untimed_runs(lines))
    spans: list[tuple[list[TranscriptLine], float, float | None]] = []
    pending_lines: list[TranscriptLine] = []
    previous_end: float | None = None
    for index, run in enumerate(runs):
        start = run[0].start
        if start is None:
            start = previous_end or 0.0
        end = run[-1].end
        if end is None and index + 1 < len(runs):
            end = runs[index + 1][0].start
        word_count = sum(len(line.text.split()) for line in run)
        is_estimated = run[0].start is None or run[-1].end is None
        if is_estimated and end is not None and end - start < MIN_SECONDS_PER_WORD * word_count:
            pending_lines += run
            continue
        if pending_lines and pending_lines[0].start is not None:
            start = pending_lines[0].start
        spans.append(([*pending_lines, *run], start, end))
        pending_lines = []
        previous_end = end
    if pending_lines:
        last_lines, start, _ = spans.pop() if spans else ([], 0.0, None)
        spans.append(([*last_lines, *pending_lines], start, pending_lines[-1].end))
    timed_lines = []
    for span_lines, span_start, span_end in spans:
        timed_lines += divide_span(span_lines, span_start, span_end)
    return timed_lines


def _group_untimed_runs(lines: Sequence[TranscriptLine]) -> Iterator[list[TranscriptLine]]:
    """Yield runs of lines that have no known time between them."""
    run: list[TranscriptLine] = []
    for line in lines:
        if run and (run[-1].end is not None or line.start is not None):
            yield run
            run = []
        run.append(line)
    yield run


def divide_span(
    lines: Sequence[TranscriptLine], start: float, end: float | None
) -> list[TranscriptLine]:
    """Divide the interval from `start` to `end`, in seconds, among `lines` by text length.

    The lines are merged into one if the interval has no end or exceeds `MAX_DIVIDED_SECONDS`.
    """
    if len(lines) == 1 or end is None or end - start > MAX_DIVIDED_SECONDS:
        return [replace(_merge_lines(lines), start=start, end=end)]
    seconds_per_character = (end - start) / sum(len(line.text) + 1 for line in lines)
    timed_lines = []
    for line in lines:
        line_end = start + seconds_per_character * (len(line.text) + 1)
        timed_lines.append(replace(line, start=round(start, 3), end=round(line_end, 3)))
        start = line_end
    return timed_lines


def _merge_lines(lines: Sequence[TranscriptLine]) -> TranscriptLine:
    """Join the texts. The speaker's labels are kept only if all lines have the same speaker."""
    first_line = lines[0]
    text = " ".join(line.text for line in lines)
    if all(line.speaker == first_line.speaker for line in lines):
        return replace(first_line, text=text)
    return TranscriptLine(text, default_language=first_line.default_language, is_subject=False)
