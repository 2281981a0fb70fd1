"""A transcript by speaker, as the formats that have a tier for each speaker need it."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agerouter.errors import escape_unprintable
from agerouter.formats.base import RenderOptions
from agerouter.types.age import AgeGroup

if TYPE_CHECKING:
    from agerouter.types.transcript import Segment, Transcript, Turn

UNKNOWN_SPEAKER = "SPEAKER_00"
TARGET_CHILD_ROLE = "Target_Child"
# CHAT's roles, which the other formats also use.
ROLES_BY_NAME = {
    "CHI": TARGET_CHILD_ROLE,
    "MOT": "Mother",
    "FAT": "Father",
    "INV": "Investigator",
}
ROLES_BY_GROUP = {
    AgeGroup.CHILD: "Child",
    AgeGroup.TEEN: "Teenager",
    AgeGroup.ADULT: "Adult",
    AgeGroup.ELDERLY: "Adult",
    None: "Unidentified",
}


@dataclass(frozen=True)
class TimedText:
    """One printable line of `text`, with a positive duration in milliseconds of the audio file."""

    start_ms: int
    end_ms: int
    text: str


@dataclass(frozen=True)
class TimedUtterance(TimedText):
    """A segment, with its `language` code, its `channel`, and the `words` that it encloses."""

    language: str | None
    channel: int | None
    words: Sequence[TimedText]


@dataclass(frozen=True)
class TranscriptParticipant:
    """One speaker.

    Attributes:
        name: Their printable name.
        role: One of CHAT's roles.
        group: Their given or predicted age group.
        age: Their given age in years.
        utterances: At least one, in order. They do not overlap.
    """

    name: str
    role: str
    group: AgeGroup | None
    age: float | None
    utterances: Sequence[TimedUtterance]

    @property
    def words(self) -> list[TimedText]:
        """The words of all utterances; none if the recogniser did not time them."""
        return [word for utterance in self.utterances for word in utterance.words]

    @property
    def age_text(self) -> str:
        """The age as years and completed months, like "7;06."; or "" if none was given."""
        if self.age is None:
            return ""
        years, months = divmod(int(round(12 * self.age, 1)), 12)
        return f"{years};{months:02d}." if months else f"{years};"


def list_participants(
    transcript: Transcript, options: RenderOptions
) -> list[TranscriptParticipant]:
    """Return each speaker who has any text, in order of appearance."""
    segments_by_name = defaultdict(list)
    for segment in transcript.segments:
        if segment.text.strip():
            segments_by_name[_get_name(segment)].append(segment)
    turns_by_name = defaultdict(list)
    for turn in transcript.turns:
        turns_by_name[_get_name(turn)].append(turn)
    groups = {
        name: next((segment.group for segment in segments if segment.group), None)
        for name, segments in segments_by_name.items()
    }
    roles = {name: ROLES_BY_NAME.get(name, ROLES_BY_GROUP[group]) for name, group in groups.items()}
    child_names = [name for name, role in roles.items() if role == ROLES_BY_GROUP[AgeGroup.CHILD]]
    if child_names and TARGET_CHILD_ROLE not in roles.values():
        target_name = max(child_names, key=lambda name: len(segments_by_name[name]))
        roles[target_name] = TARGET_CHILD_ROLE
    participants = []
    for name, segments in segments_by_name.items():
        turns = turns_by_name[name]
        age = turns[0].age if turns else None
        utterances = _time_utterances(segments, turns, transcript.language, options.media_offset)
        participants.append(TranscriptParticipant(name, roles[name], groups[name], age, utterances))
    return participants


def sort_utterances(
    participants: Sequence[TranscriptParticipant],
) -> list[tuple[TranscriptParticipant, TimedUtterance]]:
    """Return the utterances of all `participants` by start time, each after its speaker."""
    pairs = [(speaker, utterance) for speaker in participants for utterance in speaker.utterances]
    return sorted(pairs, key=lambda pair: pair[1].start_ms)


def _get_name(item: Segment | Turn) -> str:
    return _format_line(item.speaker or "") or UNKNOWN_SPEAKER


def _format_line(text: str) -> str:
    return escape_unprintable(" ".join(text.split()))


def _time_utterances(
    segments: Sequence[Segment], turns: Sequence[Turn], default_language: str | None, offset: float
) -> list[TimedUtterance]:
    """Convert one speaker's `segments`, delaying a time where it would overlap the previous one.

    Args:
        segments: The segments, in order.
        turns: The speaker's turns in order, which have the languages.
        default_language: The code of a segment whose turn has none.
        offset: Seconds to add to each time.
    """

    def convert_time(seconds: float, min_ms: int) -> int:
        return max(min_ms, round(1000 * (offset + seconds)))

    utterances = []
    end_ms = 0
    for segment in segments:
        start_ms = convert_time(segment.start, end_ms)
        end_ms = start_ms
        words = []
        for word in segment.words:
            if word.word.strip():
                word_start_ms = convert_time(word.start, end_ms)
                end_ms = convert_time(word.end, word_start_ms + 1)
                words.append(TimedText(word_start_ms, end_ms, _format_line(word.word)))
        end_ms = convert_time(segment.end, max(end_ms, start_ms + 1))
        midpoint = (segment.start + segment.end) / 2
        turn_index = max(0, bisect.bisect(turns, midpoint, key=lambda turn: turn.start) - 1)
        turn_language = turns[turn_index].language if turns else None
        text = _format_line(segment.text)
        language = turn_language or default_language
        utterances.append(TimedUtterance(start_ms, end_ms, text, language, segment.channel, words))
    return utterances
