"""Stage 8: assemble decoded chunks into a transcript, on the recording's timeline."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from agerouter.audio.segmentation import (
    COARSE_TIMESTAMP_TOLERANCE_SECONDS,
    TIMESTAMP_TOLERANCE_SECONDS,
    separate_words,
    snap_to_speech,
)
from agerouter.pipeline.speaker_summary import summarize_speakers
from agerouter.types.decision import NO_SPEECH_DECISION, get_serving_route
from agerouter.types.hypothesis import Hypothesis, Word
from agerouter.types.span import Span
from agerouter.types.transcript import Segment, Transcript, Turn


class DecodedChunk(NamedTuple):
    """The hypothesis for one chunk of a turn, or for a run of the turn's words.

    Attributes:
        turn: The turn that it belongs to.
        route: The name of the route that decoded it.
        start: The start time in seconds of the recording.
        speech: The speech segments, in seconds from `start`; empty if the times need no snapping.
        hypothesis: The text, timed in seconds from `start`.
    """

    turn: Turn
    route: str
    start: float
    speech: Sequence[Span]
    hypothesis: Hypothesis


def assemble_transcript(
    chunks: Sequence[DecodedChunk],
    language: str | None,
    duration: float,
    corrupt_spans: Sequence[Span] = (),
) -> Transcript:
    """Join decoded chunks into a transcript.

    Args:
        chunks: The chunks of all turns and channels, in any order.
        language: The language code to report if the main turn has none.
        duration: The duration of the recording in seconds.
        corrupt_spans: The spans of the file that could not be decoded.
    """
    chunks = sorted(chunks, key=lambda chunk: chunk.start)
    turns_by_key = {}
    for chunk in chunks:
        turn = chunk.turn
        # An endpoint may have detected another language than the router did.
        turn_language = chunk.hypothesis.language or turn.language
        turns_by_key[turn.start, turn.channel] = replace(turn, language=turn_language)
    turns = list(turns_by_key.values())
    main_turn = select_main_turn(turns)
    segments = [segment for chunk in chunks for segment in _build_segments(chunk)]
    segments.sort(key=lambda segment: segment.start)
    return Transcript(
        text=" ".join(chunk.hypothesis.text for chunk in chunks if chunk.hypothesis.text),
        segments=segments,
        language=main_turn.language or language,
        decision=main_turn.decision,
        turns=turns,
        duration=duration,
        damage=list(corrupt_spans),
        speakers=summarize_speakers(segments, turns),
    )


def select_main_turn(turns: Sequence[Turn]) -> Turn:
    """Return the longest turn on the route that has the most time, to represent the recording.

    If `turns` have several routes, its decision's reason gives their shares.
    """
    if not turns:
        return Turn(0.0, 0.0, NO_SPEECH_DECISION)
    milliseconds_by_route: Counter[str] = Counter()
    for turn in turns:
        route_name = get_serving_route(turn.decision.route)
        milliseconds_by_route[route_name] += round(1000 * turn.span.duration)

    def get_rank(turn: Turn) -> tuple[int, float]:
        return milliseconds_by_route[get_serving_route(turn.decision.route)], turn.span.duration

    main_turn = max(turns, key=get_rank)
    if len(milliseconds_by_route) == 1:
        return main_turn
    shares = ", ".join(
        f"{route_name} {milliseconds / milliseconds_by_route.total():.0%}"
        for route_name, milliseconds in milliseconds_by_route.most_common()
    )
    reason = f"routed turn by turn ({shares}); the longest is {main_turn.decision.reason}"
    return replace(main_turn, decision=replace(main_turn.decision, reason=reason))


def _build_segments(chunk: DecodedChunk) -> Iterator[Segment]:
    """Yield the segments of `chunk`, snapped to its speech and timed in the recording."""

    def convert_to_recording_time(span: Span) -> Span:
        return Span(round(chunk.start + span.start, 3), round(chunk.start + span.end, 3))

    previous_end = 0.0
    for segment in chunk.hypothesis.segments:
        tolerance = (
            TIMESTAMP_TOLERANCE_SECONDS if segment.words else COARSE_TIMESTAMP_TOLERANCE_SECONDS
        )
        span = Span(segment.start, segment.end)
        span = snap_to_speech(span, chunk.speech, previous_end, tolerance)
        word_spans = separate_words([Span(word.start, word.end) for word in segment.words], span)
        if word_spans:
            span = Span(span.start, max(span.end, word_spans[-1].end))
        previous_end = span.end
        speaker = chunk.turn.speaker
        words = tuple(
            Word(
                word.word, *convert_to_recording_time(word_span), word.probability, speaker=speaker
            )
            for word, word_span in zip(segment.words, word_spans, strict=True)
        )
        start, end = convert_to_recording_time(span)
        fields: dict[str, Any] = vars(segment) | {"start": start, "end": end, "words": words}
        yield Segment(
            **fields,
            route=chunk.route,
            speaker=speaker,
            channel=chunk.turn.channel,
            group=chunk.turn.decision.group,
        )
