"""The result of `transcribe`: turns and segments, timed in seconds of the recording."""

from dataclasses import dataclass, field

from agerouter.types.age import AgeGroup
from agerouter.types.decision import Decision
from agerouter.types.hypothesis import HypothesisSegment
from agerouter.types.span import Span


@dataclass(frozen=True)
class Turn:
    """Consecutive speech of one speaker, with one language and route.

    Attributes:
        start: The start time in seconds.
        end: The end time in seconds.
        decision: The routing decision.
        language: The language code; None if no language was given or detected.
        speaker: The speaker's name, like SPEAKER_00, or the one that the user gave.
        channel: The channel index from 0, if channels are routed separately.
        age: The speaker's age in years, if the user gave an exact one.
    """

    start: float
    end: float
    decision: Decision
    language: str | None = None
    speaker: str | None = None
    channel: int | None = None
    age: float | None = None

    @property
    def span(self) -> Span:
        """The start and end times."""
        return Span(self.start, self.end)


@dataclass(frozen=True)
class Segment(HypothesisSegment):
    """Timed text, with its route and speaker.

    Attributes:
        route: The name of the route that decoded it.
        speaker: The speaker's name, like SPEAKER_00, or the one that the user gave.
        channel: The channel index from 0, if channels are routed separately.
        group: The speaker's most probable age group.
        final: False for a stream's partial result, which later segments replace.
    """

    route: str
    speaker: str | None = None
    channel: int | None = None
    group: AgeGroup | None = None
    final: bool = True


@dataclass(frozen=True)
class SpeakerSummary:
    """How much one speaker said.

    Attributes:
        group: The most probable age group, or the given one.
        route: The name of the route that was selected for most of the speech.
        seconds: The total duration of the speaker's segments.
        segments: The number of segments.
        words: The number of words. In a script without spaces, each character counts as one.
        distinct_words: The number of different words, ignoring case and punctuation.
        words_per_minute: `words` for each minute of `seconds`.
        words_per_segment: `words` for each of `segments`.
    """

    group: AgeGroup | None
    route: str
    seconds: float
    segments: int
    words: int
    distinct_words: int
    words_per_minute: float
    words_per_segment: float


@dataclass(frozen=True)
class Transcript:
    """The text of a recording, with its times and routing decisions.

    Attributes:
        text: The full text.
        segments: The timed text, in order.
        language: The language code; None if there was no speech to detect it from.
        decision: The decision of the longest turn on the route that has the most time.
        turns: The turns, in order.
        duration: The duration of the audio in seconds.
        damage: The spans of the file that could not be decoded.
        speakers: The summary of each speaker who has a segment, by name, in order of appearance.
    """

    text: str
    segments: list[Segment]
    language: str | None
    decision: Decision
    turns: list[Turn]
    duration: float = 0.0
    damage: list[Span] = field(default_factory=list)
    speakers: dict[str, SpeakerSummary] = field(default_factory=dict)
