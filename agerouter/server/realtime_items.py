"""Conversion of a stream's segments to the events of the realtime protocol's items."""

from collections.abc import Sequence

from agerouter.server.parameters import format_usage
from agerouter.server.realtime_protocol import RealtimeEventSender
from agerouter.types.transcript import Segment

TRANSCRIPTION_EVENT_PREFIX = "conversation.item.input_audio_transcription"


class RealtimeItemPublisher:
    """The state of a session's current item, which is the unit that gets one final transcript.

    Args:
        sender: The sender of the session's events.

    Attributes:
        session_seconds: The duration of all the audio so far, which the session updates.
    """

    def __init__(self, sender: RealtimeEventSender) -> None:
        self.session_seconds = 0.0
        self._sender = sender
        # Both times are in seconds of the session. Segments count from their stream's start.
        self._stream_start = 0.0
        self._item_start = 0.0
        self._item_id: str | None = None
        self._previous_item_id: str | None = None
        self._final_segments: list[Segment] = []
        self._latest_words: list[str] = []  # These include the latest partial result.
        self._sent_word_count = 0

    def mark_stream_start(self) -> None:
        """Record that the times of subsequent segments count from `session_seconds`."""
        self._stream_start = self.session_seconds

    def reset_item(self) -> None:
        """Discard the current item, without sending an event."""
        self._item_id = None
        self._item_start = self.session_seconds
        self._final_segments = []
        self._latest_words = []
        self._sent_word_count = 0

    async def publish_segments(self, segments: Sequence[Segment], *, detects_turns: bool) -> None:
        """Send the events for a stream's new segments.

        Args:
            segments: Final segments and partial results.
            detects_turns: Whether final segments complete the item, and the start and end of speech
                are reported.
        """
        final_segments = [segment for segment in segments if segment.final]
        if final_segments:
            await self._start_item(final_segments[0].start, detects_turns)
            self._final_segments.extend(final_segments)
            if detects_turns:
                await self._sender.send_event(
                    "input_audio_buffer.speech_stopped",
                    audio_end_ms=self._convert_to_session_ms(final_segments[-1].end),
                    item_id=self._item_id,
                )
                await self.complete_item()
        partial_segments = [segment for segment in segments if not segment.final]
        if partial_segments:
            await self._start_item(partial_segments[0].start, detects_turns)
        if partial_segments or self._final_segments:
            await self._send_stable_words(partial_segments)

    async def complete_item(self, last_segments: Sequence[Segment] = ()) -> None:
        """Add the final `last_segments` to the item, and send its transcript, even if empty."""
        self._final_segments.extend(last_segments)
        if not self._item_id:
            self._item_id = self._sender.create_id("item")
        await self._sender.send_event(
            "input_audio_buffer.committed",
            item_id=self._item_id,
            previous_item_id=self._previous_item_id,
        )
        words = _split_words(self._final_segments)
        await self._send_delta(words)
        longest_segment = max(
            self._final_segments, key=lambda segment: segment.end - segment.start, default=None
        )
        await self._sender.send_event(
            f"{TRANSCRIPTION_EVENT_PREFIX}.completed",
            item_id=self._item_id,
            content_index=0,
            transcript=" ".join(words),
            usage=format_usage(self.session_seconds - self._item_start),
            route=longest_segment.route if longest_segment else None,
            speaker=longest_segment.speaker if longest_segment else None,
            group=longest_segment.group if longest_segment else None,
        )
        self._previous_item_id = self._item_id
        self.reset_item()

    async def _start_item(self, stream_time: float, detects_turns: bool) -> None:
        if self._item_id:
            return
        self._item_id = self._sender.create_id("item")
        if detects_turns:
            await self._sender.send_event(
                "input_audio_buffer.speech_started",
                audio_start_ms=self._convert_to_session_ms(stream_time),
                item_id=self._item_id,
            )

    async def _send_stable_words(self, partial_segments: Sequence[Segment]) -> None:
        """Send the words that are final or equal in two consecutive results: a delta is final."""
        final_words = _split_words(self._final_segments)
        words = final_words + _split_words(partial_segments)
        stable_words = []
        # The last word may still be incomplete.
        for word, previous_word in zip(words[:-1], self._latest_words, strict=False):
            if word != previous_word:
                break
            stable_words.append(word)
        self._latest_words = words
        await self._send_delta(max(stable_words, final_words, key=len))

    async def _send_delta(self, words: Sequence[str]) -> None:
        """Send those of the item's `words` that have not been sent."""
        new_words = words[self._sent_word_count :]
        if not new_words:
            return
        separator = " " if self._sent_word_count else ""
        self._sent_word_count = len(words)
        await self._sender.send_event(
            f"{TRANSCRIPTION_EVENT_PREFIX}.delta",
            item_id=self._item_id,
            content_index=0,
            delta=separator + " ".join(new_words),
        )

    def _convert_to_session_ms(self, stream_time: float) -> int:
        return round(1000 * (self._stream_start + stream_time))


def _split_words(segments: Sequence[Segment]) -> list[str]:
    return " ".join(segment.text for segment in segments).split()
