"""Live audio: each speech segment is routed and decoded like a recording, as soon as it ends."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from agerouter.audio.endpointer import Endpointer, LiveSpeechSegment
from agerouter.audio.live import LiveAudioConverter
from agerouter.audio.samples import get_duration
from agerouter.engines.sentences import (
    build_hypothesis,
    decapitalize_text,
    edit_first_word,
    edit_last_word,
    get_words,
    remove_full_stop,
)
from agerouter.errors import AgeRouterError
from agerouter.pipeline.contexts import ContextCache, ContextScope
from agerouter.pipeline.language import MIN_SPEAKER_LANGUAGE_SECONDS
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.routing import RoutedTurn
from agerouter.pipeline.runner import Pipeline
from agerouter.pipeline.session import SpeakerSession
from agerouter.pipeline.transcript import DecodedChunk, assemble_transcript
from agerouter.pipeline.words import (
    RoutedWord,
    capitalize_continuation,
    group_words,
    merge_equal_turns,
    splice_words,
    split_pending_words,
    ungroup_words,
)
from agerouter.runtime.scheduler import bind_job, get_scheduler
from agerouter.types.span import SAMPLE_RATE
from agerouter.types.transcript import Segment, Turn

PARTIAL_INTERVAL_SECONDS = 0.5  # of audio between two partial results
PARTIAL_INTERVAL_TOLERANCE_SECONDS = 0.04
MAX_PARTIAL_PAUSE_SECONDS = 0.2  # after this silence, a partial result only delays the final one
MIN_ROUTING_SECONDS = 1.0  # of speech, from which a partial result does not reuse the last route
OVERLAP_SECONDS = 2.5  # the end of a truncated segment, which is decoded again with the next


class Stream:
    """A live transcription of one audio source, for one thread at a time.

    `Router.stream` creates it.

    Attributes:
        guesses: Whether `feed` also returns partial results.
        job: The scheduler's job. Setting its `is_cancelled` drops the work in progress.
    """

    def __init__(self, pipeline: Pipeline, context_cache: ContextCache, *, guesses: bool) -> None:
        options = pipeline.options
        if options.turns is not None or options.channels or options.clip_spans or options.speaker:
            raise AgeRouterError(
                "a stream takes no turns, channels, speaker or clip_timestamps; "
                "open one for each channel, and give `age` if it is known"
            )
        self.guesses = guesses
        self.job = pipeline.job
        # The first speech need not hold every speaker, so their number is only an upper limit.
        hints = replace(options.hints, count=options.hints.count._replace(minimum=1))
        self._pipeline = replace(pipeline, options=replace(options, hints=hints))
        self._convert_audio = LiveAudioConverter(options.sample_rate)
        self._endpointer = Endpointer()
        self._is_closed = False
        self._session = SpeakerSession()
        self._contexts = ContextScope(context_cache, self._session)
        self._last_turn: Turn | None = None  # partial results take its route
        self._is_pending_segment_routed = False  # `_last_turn` is of the unfinished segment
        self._last_partial_end = 0.0  # in seconds of the stream
        self._overlap_samples = np.zeros(0, np.float32)  # the end of a truncated segment
        self._pending_words: list[RoutedWord] = []  # the words in the overlap, which are not final
        self._is_sentence_open = False  # the last final segment has no final mark

    def feed(self, samples: ArrayLike | bytes) -> list[Segment]:
        """Add audio to the stream.

        Args:
            samples: An array, or 16-bit PCM bytes, at the stream's sample rate.

        Returns:
            The final segments of all speech that has now ended, and then any partial result.

        Raises:
            AgeRouterError: The stream is closed, or `samples` is not audio.
        """
        if self._is_closed:
            raise AgeRouterError("the stream is closed; open another with router.stream()")
        ended_speech = self._endpointer.add_samples(self._convert_audio(samples))
        segments = self._decode_final(ended_speech, may_continue=True)
        if self.guesses and self._endpointer.pause_seconds < MAX_PARTIAL_PAUSE_SECONDS:
            pending_speech = self._endpointer.pending_segment
            if pending_speech:
                segments += self._decode_partial(pending_speech)
        return segments

    def flush(self) -> list[Segment]:
        """End the current speech, as when a push-to-talk button is released, and return it."""
        return self._decode_final(self._endpointer.flush(), may_continue=False)

    def close(self) -> list[Segment]:
        """End the stream, and return the final segments of the remaining speech."""
        self._is_closed = True
        segments = self.flush()
        self._contexts.cache.remove_owner(self._contexts.owner)
        return segments

    def _decode_final(
        self, ended_speech: Iterable[LiveSpeechSegment], *, may_continue: bool
    ) -> list[Segment]:
        segments = []
        for speech in ended_speech:
            speech = self._prepend_overlap(speech)
            with bind_job(self.job):
                recording = _analyze_speech(speech)
                turns = self._route_speech(recording, self._session)
                chunks = self._decode_speech(speech, recording, turns, self._contexts)
            self._overlap_samples = self._overlap_samples[:0]
            self._pending_words = []
            self._is_sentence_open = False
            if chunks and speech.is_truncated:
                chunks = self._withhold_end(speech, chunks)
            elif chunks and may_continue:
                chunks[-1] = self._leave_sentence_open(chunks[-1])
            segments += assemble_transcript(chunks, None, 0.0).segments
            self._is_pending_segment_routed = False
            if turns and recording.speech_mask.duration >= MIN_SPEAKER_LANGUAGE_SECONDS:
                for turn, *_ in turns:
                    self._session.set_language(str(turn.speaker), str(turn.language))
        return segments

    def _decode_partial(self, speech: LiveSpeechSegment) -> list[Segment]:
        end_time = speech.start + get_duration(speech.samples)
        next_partial_end = self._last_partial_end + PARTIAL_INTERVAL_SECONDS
        if end_time < next_partial_end - PARTIAL_INTERVAL_TOLERANCE_SECONDS:
            return []
        self._last_partial_end = end_time
        speech = self._prepend_overlap(speech)
        with bind_job(self.job):
            recording = _analyze_speech(speech)
            if not recording.speech_segments:
                return []
            is_routable = recording.speech_mask.duration >= MIN_ROUTING_SECONDS
            if not self._last_turn or (is_routable and not self._is_pending_segment_routed):
                # The copy keeps unfinished speech out of the speakers' profiles.
                self._route_speech(recording, self._session.copy(), self._session.language)
                self._is_pending_segment_routed = is_routable
            assert self._last_turn
            span = recording.span
            turn = replace(self._last_turn, start=span.start, end=span.end)
            turns = [RoutedTurn(turn, recording.speech_segments, recording.sound_spans, span)]
            contexts = self._contexts._replace(is_read_only=True)
            chunks = self._decode_speech(speech, recording, turns, contexts)
        segments = assemble_transcript(chunks, None, 0.0).segments
        return [replace(segment, final=False) for segment in segments]

    def _route_speech(
        self,
        recording: AnalyzedRecording,
        session: SpeakerSession,
        assumed_language: str | None = None,
    ) -> list[RoutedTurn]:
        """Route `recording`. `assumed_language` skips language detection."""
        options = self._pipeline.options
        options = replace(options, language=options.language or assumed_language)
        turns = replace(self._pipeline, options=options).route_recording(recording, session=session)
        if turns:
            self._last_turn = turns[-1].turn
        return turns

    def _decode_speech(
        self,
        speech: LiveSpeechSegment,
        recording: AnalyzedRecording,
        turns: Sequence[RoutedTurn],
        contexts: ContextScope,
    ) -> list[DecodedChunk]:
        """Decode `turns` in the stream's time, and join them to any pending words."""
        pipeline = replace(self._pipeline, contexts=contexts)
        chunks = [
            chunk._replace(start=chunk.start + speech.start)
            for chunk in pipeline.decode_turns(recording, turns)
            if chunk.hypothesis.text
        ]
        if chunks and self._is_sentence_open:
            hypothesis = edit_first_word(chunks[0].hypothesis, decapitalize_text)
            chunks[0] = chunks[0]._replace(hypothesis=hypothesis)
        if not self._pending_words:
            return chunks
        words = splice_words(self._pending_words, ungroup_words(chunks))
        words = capitalize_continuation("", merge_equal_turns(words))
        untimed_chunks = [chunk for chunk in chunks if not get_words(chunk.hypothesis)]
        return [*group_words(words), *untimed_chunks]

    def _prepend_overlap(self, speech: LiveSpeechSegment) -> LiveSpeechSegment:
        start = speech.start - get_duration(self._overlap_samples)
        samples = np.concatenate([self._overlap_samples, speech.samples])
        return LiveSpeechSegment(start, samples, speech.is_truncated)

    def _withhold_end(
        self, speech: LiveSpeechSegment, chunks: list[DecodedChunk]
    ) -> list[DecodedChunk]:
        """Withhold the last words of truncated `speech`, or without word times, its full stop.

        Only the next speech segment shows whether a sentence ends at the cut.
        """
        if not all(get_words(chunk.hypothesis) for chunk in chunks):
            last_chunk = chunks[-1]
            self._is_sentence_open = not last_chunk.hypothesis.text.endswith(("?", "!"))
            hypothesis = edit_last_word(last_chunk.hypothesis, remove_full_stop)
            return [*chunks[:-1], last_chunk._replace(hypothesis=hypothesis)]
        self._overlap_samples = speech.samples[-round(OVERLAP_SECONDS * SAMPLE_RATE) :].copy()
        end_time = speech.start + get_duration(speech.samples)
        overlap_start = end_time - get_duration(self._overlap_samples)
        final_words, self._pending_words = split_pending_words(ungroup_words(chunks), overlap_start)
        return list(group_words(final_words))

    def _leave_sentence_open(self, chunk: DecodedChunk) -> DecodedChunk:
        """Remove the final mark of `chunk` if its recognizer expects the sentence to continue."""
        words = get_words(chunk.hypothesis)
        if not words or words[-1].open_text is None:
            return chunk
        self._is_sentence_open = True
        words[-1] = replace(words[-1], word=words[-1].open_text, tokens=words[-1].tokens[:-1])
        return chunk._replace(hypothesis=build_hypothesis(words))


def _analyze_speech(speech: LiveSpeechSegment) -> AnalyzedRecording:
    return get_scheduler().run(functools.partial(AnalyzedRecording, speech.samples))
