"""The validated arguments of `Router.transcribe`."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from agerouter.errors import AgeRouterError
from agerouter.types.decision import Decision, SpeakerScores
from agerouter.types.decoding import DEFAULT_DECODING, DecodingOptions
from agerouter.types.span import SAMPLE_RATE, Span
from agerouter.types.speaker_turn import SpeakerTurn
from agerouter.types.speakers import SpeakerHints


class SpeakerHistory(Hashable, Protocol):
    """The scores of one speaker's recordings, as `agerouter.Speaker` keeps them."""

    def add_scores(self, audio_digest: str, scores: SpeakerScores) -> SpeakerScores:
        """Store the `scores` of a recording, and return those of all recordings, pooled."""


@dataclass(frozen=True)
class TranscribeOptions:
    """The user's arguments for one recording or stream, as `Router.parse_options` returns them.

    Attributes:
        sample_rate: The sample rate of audio that is given as an array.
        language: The language code; None to detect it.
        languages: The only language codes that may be detected; empty for any.
        classifier: The name of the age classifier.
        forced_decision: The decision that a given route or age implies. It skips the classifier.
        speaker: The history of the only speaker, with which this recording is pooled.
        turns: The speaker turns. Only these are transcribed.
        channels: Whether each channel is one speaker.
        hints: What the user said about the speakers' number, ages and voices.
        context: Whether a speaker's chunks are decoded with their other speech.
        decoding: The options for the recognizers.
        clip_spans: The only spans to transcribe; empty for the full recording.

    Raises:
        AgeRouterError: More than one of `speaker`, `turns` and `channels` is set, or `hints`
            contradict it.
    """

    sample_rate: float = SAMPLE_RATE
    language: str | None = None
    languages: tuple[str, ...] = ()
    classifier: str | None = None
    forced_decision: Decision | None = None
    speaker: SpeakerHistory | None = None
    turns: Sequence[SpeakerTurn] | None = None
    channels: bool = False
    hints: SpeakerHints = field(default_factory=SpeakerHints)
    context: bool = True
    decoding: DecodingOptions = DEFAULT_DECODING
    clip_spans: Sequence[Span] = ()

    def __post_init__(self) -> None:
        is_set = [self.speaker is not None, self.turns is not None, bool(self.channels)]
        if is_set.count(True) > 1:
            raise AgeRouterError("speaker, turns and channels exclude each other; give only one")
        count = self.hints.count
        if self.speaker is not None and max(count.minimum, len(self.hints.ages)) > 1:
            raise AgeRouterError(
                f"speaker (--same-speaker) means 1 speaker, but num_speakers or age means "
                f"{max(count.minimum, len(self.hints.ages))}; give only one"
            )
        if any(is_set) and (self.hints.enrollments or count.minimum > 1):
            raise AgeRouterError(
                "speaker, turns and channels say who speaks; omit num_speakers and enroll"
            )
