"""Stage 5: select each speech segment's route for its language, and join segments into turns."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from agerouter.audio import segmentation
from agerouter.pipeline.diarizers import (
    MAX_REPLY_PAUSE_SECONDS,
    MAX_TURN_PAUSE_SECONDS,
    resolve_turn_overlaps,
)
from agerouter.pipeline.language import LanguageProbabilities
from agerouter.pipeline.policy import RoutingPolicy
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.speaker_turns import LabelledSegment
from agerouter.types.decoding import Task
from agerouter.types.options import TranscribeOptions
from agerouter.types.span import Span
from agerouter.types.transcript import Turn


class RoutedTurn(NamedTuple):
    """A turn with the audio to decode for it.

    Attributes:
        turn: The turn, with its decision and language.
        speech_segments: Its speech segments.
        sound_spans: Those segments and the other sounds near them, which may also be speech.
        bounds: The span around it that belongs to no other turn.
    """

    turn: Turn
    speech_segments: Sequence[Span]
    sound_spans: Sequence[Span]
    bounds: Span


@dataclass(frozen=True)
class TurnBuilder:
    """Builds the turns of one recording from all its labelled `segments`, which are in order."""

    recording: AnalyzedRecording
    segments: Sequence[LabelledSegment]
    policy: RoutingPolicy
    options: TranscribeOptions

    def select_routes(self, languages: Sequence[LanguageProbabilities]) -> list[RoutedTurn]:
        """Return the recording's turns. `languages` has each segment's, or {} if it is unknown."""
        return self._build_turns(self.segments, languages, self.options.decoding.task)

    def select_draft_routes(self, language: str, region: Sequence[Span]) -> list[RoutedTurn]:
        """Return the turns for a draft transcript of the sorted segments `region`.

        The cost is linear in the extent of `region`: the rest of the recording affects the result
        only through the segment on each side, which limits the margins.
        """
        start_index = bisect.bisect_left(self.segments, region[0], key=lambda item: item.span)
        end_index = bisect.bisect(self.segments, region[-1], key=lambda item: item.span)
        segments = self.segments[max(0, start_index - 1) : end_index + 1]
        region_spans = set(region)
        languages = [{language: 1.0} if item.span in region_spans else {} for item in segments]
        turns = self._build_turns(segments, languages, "transcribe")
        return [routed for routed in turns if routed.turn.language]

    @cached_property
    def _sound_spans(self) -> list[Span]:
        """The sounds that may be decoded: all of them, or those in the user's turns."""
        if self.options.turns is None:
            return self.recording.sound_spans
        sound_spans = []
        for turn_span, _ in resolve_turn_overlaps(self.options.turns, self.recording.span.end):
            sound_spans += segmentation.clip_spans(self.recording.sound_spans, turn_span)
        return sound_spans

    def _build_turns(
        self,
        segments: Sequence[LabelledSegment],
        languages: Sequence[LanguageProbabilities],
        task: Task,
    ) -> list[RoutedTurn]:
        turns, turn_segments = self._join_segments(segments, languages, task)
        extents = [Span(spans[0].start, spans[-1].end) for spans in turn_segments]
        turn_bounds = segmentation.pad_spans(extents, MAX_TURN_PAUSE_SECONDS, self.recording.span)
        routed_turns = []
        for turn, spans, bounds in zip(turns, turn_segments, turn_bounds, strict=True):
            sound_spans = segmentation.clip_spans(self._sound_spans, bounds) or spans
            turn = self._apply_short_clip_route(turn, spans)
            routed_turns.append(RoutedTurn(turn, spans, sound_spans, bounds))
        return routed_turns

    def _join_segments(
        self,
        segments: Sequence[LabelledSegment],
        languages: Sequence[LanguageProbabilities],
        task: Task,
    ) -> tuple[list[Turn], list[list[Span]]]:
        """Return the turns, and the speech segments of each."""
        max_pause = MAX_REPLY_PAUSE_SECONDS if self.options.channels else MAX_TURN_PAUSE_SECONDS
        padded_spans = segmentation.pad_spans(
            [segment.span for segment in segments],
            segmentation.CHUNK_MARGIN_SECONDS,
            self.recording.span,
        )
        turns: list[Turn] = []
        turn_segments: list[list[Span]] = []
        for segment, span, probabilities in zip(segments, padded_spans, languages, strict=True):
            decision, language = self.policy.apply_language_constraint(
                segment.decision, probabilities, task
            )
            channel = self.recording.channel
            turn = Turn(*span, decision, language, segment.speaker, channel, segment.age)
            is_adjacent = turns and segment.span.start - turn_segments[-1][-1].end <= max_pause
            if is_adjacent and _get_turn_key(turns[-1]) == _get_turn_key(turn):
                turns[-1] = replace(turns[-1], end=turn.end)
                turn_segments[-1].append(segment.span)
            else:
                turns.append(turn)
                turn_segments.append([segment.span])
        return turns, turn_segments

    def _apply_short_clip_route(self, turn: Turn, speech_segments: Sequence[Span]) -> Turn:
        """Report the short-clip route for `turn` if that will decode all its chunks."""
        if self.policy.capabilities is None:
            return turn
        config = self.policy.capabilities.chunking
        chunks = segmentation.group_into_chunks(
            speech_segments, turn.span, config.max_seconds, config.max_pause_seconds
        )
        durations = [span.duration for span, _ in chunks]
        decision = self.policy.select_short_clip_route(
            turn.decision, turn.language, durations, self.options.decoding
        )
        return replace(turn, decision=decision)


def _get_turn_key(turn: Turn) -> tuple[object, ...]:
    """Return the values that all segments of one turn share."""
    return turn.decision.route, turn.decision.group, turn.language, turn.speaker
