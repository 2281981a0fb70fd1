"""Count what each speaker of a transcript said."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import regex

from agerouter.scoring.normalization import UNSPACED_PATTERN
from agerouter.types.age import AgeGroup
from agerouter.types.decision import get_serving_route
from agerouter.types.transcript import Segment, SpeakerSummary, Turn

WORD_PATTERN = regex.compile(r"\w(?:\S*\w)?")  # without the punctuation at either end


def summarize_speakers(
    segments: Sequence[Segment], turns: Sequence[Turn]
) -> dict[str, SpeakerSummary]:
    """Return the summary of each speaker of `segments`, by name, in order of appearance."""
    segments_by_speaker = defaultdict(list)
    for segment in segments:
        segments_by_speaker[segment.speaker].append(segment)
    turns_by_speaker = defaultdict(list)
    for turn in turns:
        turns_by_speaker[turn.speaker].append(turn)
    return {
        str(speaker): _summarize_speaker(speaker_segments, turns_by_speaker[speaker])
        for speaker, speaker_segments in segments_by_speaker.items()
    }


def _summarize_speaker(segments: Sequence[Segment], turns: Sequence[Turn]) -> SpeakerSummary:
    milliseconds_by_route: Counter[str] = Counter()
    group: AgeGroup | None = None
    for turn in turns:
        route_name = get_serving_route(turn.decision.route)
        milliseconds_by_route[route_name] += round(1000 * turn.span.duration)
        group = group or turn.decision.group
    seconds = math.fsum(segment.end - segment.start for segment in segments)
    words = [word for segment in segments for word in _split_words(segment.text)]
    return SpeakerSummary(
        group=group,
        route=max(milliseconds_by_route, key=milliseconds_by_route.__getitem__),
        seconds=round(seconds, 3),
        segments=len(segments),
        words=len(words),
        distinct_words=len(set(words)),
        words_per_minute=round(60 * len(words) / seconds, 1) if seconds else 0.0,
        words_per_segment=round(len(words) / len(segments), 2),
    )


def _split_words(text: str) -> list[str]:
    return WORD_PATTERN.findall(UNSPACED_PATTERN.sub(r" \g<0> ", text).casefold())
