"""Divide a recording's sounds into overlapping chunks, in which long silences are shortened."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from agerouter.audio import timeline
from agerouter.audio.samples import Samples, Span

# A lone word gets no margin. On dev, silence round it turned "six" into "seks".
MAX_WORD_SECONDS = 1.5
UNTRIMMED_MARGIN = 2.0  # seconds round each sound, which leave a typical clip whole


@dataclass(frozen=True)
class AudioChunk:
    """Spans of a recording that are joined end to end."""

    spans: tuple[Span, ...]

    @property
    def limits(self) -> Span:
        return Span(self.spans[0].start, self.spans[-1].end)

    @cached_property
    def _offsets(self) -> list[float]:
        """The chunk time at which each span starts, and last the chunk's duration."""
        return [0.0, *itertools.accumulate(span.seconds for span in self.spans)]

    def extract_samples(self, recording: Samples) -> Samples:
        return np.concatenate([span.of(recording) for span in self.spans])

    def to_chunk_time(self, span: Span) -> Span:
        """Convert a `span` of the recording. A time in a removed silence maps to its join."""
        times = []
        for time in span:
            index = max(0, bisect.bisect(self.spans, time, key=lambda kept: kept.start) - 1)
            kept = self.spans[index]
            times.append(self._offsets[index] + min(max(time - kept.start, 0.0), kept.seconds))
        return Span(*times)

    def select_spans(self, spans: Sequence[Span]) -> list[Span]:
        """Return the parts of the recording's `spans` that this chunk holds, in its time."""
        parts = (part for kept in self.spans for part in timeline.within(spans, kept))
        return [self.to_chunk_time(part) for part in parts]

    def to_recording_time(self, span: Span) -> Span:
        """Convert a `span` of the chunk, which is cut off at a join that it crosses."""
        index = self._find_index((span.start + span.end) / 2)
        kept = self.spans[index]
        start, end = (kept.start + time - self._offsets[index] for time in span)
        return Span(max(start, kept.start), min(end, kept.end))

    def select_part(self, part: Span) -> "AudioChunk":
        """Return the chunk that holds `part`, which is in this chunk's time."""
        spans = []
        for index in range(self._find_index(part.start), self._find_index(part.end) + 1):
            kept = self.spans[index]
            start, end = (kept.start + time - self._offsets[index] for time in part)
            spans.append(Span(max(start, kept.start), min(end, kept.end)))
        return AudioChunk(tuple(span for span in spans if span.seconds > 1e-6))

    def _find_index(self, chunk_time: float) -> int:
        index = bisect.bisect(self._offsets, chunk_time) - 1
        return min(max(index, 0), len(self.spans) - 1)


def split_into_chunks(
    sounds: Sequence[Span],
    limits: Span,
    max_seconds: float,
    overlap_seconds: float,
    *,
    trim_silence: bool = True,
) -> Iterator[AudioChunk]:
    """Cut at pauses into chunks of up to `max_seconds`, and start each `overlap_seconds` earlier.

    `sounds` are in order, and none lasts more than a few seconds. A pause keeps only the margins
    of the sounds on its two sides, so that the recogniser can continue a sentence across it.
    Without `trim_silence`, the margins are wide, and only long pauses are shortened.
    """
    margin = timeline.WINDOW_MARGIN if trim_silence else UNTRIMMED_MARGIN
    extent = Span(sounds[0].start, sounds[-1].end)
    if trim_silence and extent.seconds <= MAX_WORD_SECONDS:
        limits = extent
    kept_spans = timeline.merge_spans(timeline.padded(sounds, margin, limits))
    joined = AudioChunk(tuple(kept_spans))
    joined_sounds = [joined.to_chunk_time(sound) for sound in sounds]
    joined_limits = joined.to_chunk_time(limits)
    parts = timeline.windows(joined_sounds, joined_limits, max_seconds, max_seconds, margin)
    for part, _ in parts:
        yield joined.select_part(Span(max(0.0, part.start - overlap_seconds), part.end))
