"""Decode each turn in separate chunks, with a recognizer that may give no word times."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agerouter.audio.samples import get_duration
from agerouter.engines.sentences import (
    add_final_mark,
    capitalize_text,
    edit_first_word,
    edit_last_word,
)
from agerouter.pipeline.packs import GetRecognizer
from agerouter.pipeline.policy import RoutingPolicy
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.routing import RoutedTurn
from agerouter.pipeline.transcript import DecodedChunk
from agerouter.types.decoding import DEFAULT_DECODING, DecodingOptions
from agerouter.types.hypothesis import AudioChunk, Hypothesis
from agerouter.types.options import TranscribeOptions
from agerouter.types.transcript import Turn

MAX_PREVIOUS_TEXT_CHARACTERS = 2000


class TurnChunk(NamedTuple):
    """A chunk of one turn, with its route's name and its start in seconds of the recording."""

    turn: Turn
    route: str
    start: float
    audio: AudioChunk


@dataclass(frozen=True)
class TurnChunkDecoder:
    """Builds and decodes the single-turn chunks of one recording."""

    recording: AnalyzedRecording
    policy: RoutingPolicy
    options: TranscribeOptions
    get_recognizer: GetRecognizer

    def build_chunks(self, routed: RoutedTurn) -> list[TurnChunk]:
        """Divide the speech of the turn `routed` into chunks, each with a route."""
        turn = routed.turn
        config = self.get_recognizer(turn.decision.route).chunking_config
        audio_chunks = self.recording.build_chunks(
            routed.speech_segments, turn.span, config, str(turn.language)
        )
        chunks = []
        for start, audio in audio_chunks:
            decision = self.policy.select_short_clip_route(
                turn.decision, turn.language, [get_duration(audio.samples)], self.options.decoding
            )
            audio = audio._replace(is_language_detected=not self.options.language)
            chunks.append(TurnChunk(turn, decision.route, start, audio))
        return chunks

    def decode_chunks(
        self, chunks_by_turn: Sequence[Sequence[TurnChunk]]
    ) -> Iterator[DecodedChunk]:
        """Yield the hypothesis of each chunk, with a capital and a final mark for each turn.

        All chunks are queued at once. With `condition_on_previous_text`, each needs the text of the
        one before, so one chunk of each turn is queued at a time, and they are yielded in that
        order.
        """
        decoding = self.options.decoding
        if decoding.condition_on_previous_text:
            columns = itertools.zip_longest(*chunks_by_turn)
            batches = [[chunk for chunk in column if chunk] for column in columns]
        else:
            batches = [list(itertools.chain(*chunks_by_turn))]
        first_chunk_starts = {chunks[0].start for chunks in chunks_by_turn}
        last_chunk_starts = {chunks[-1].start for chunks in chunks_by_turn}
        # The user's own `suppress_tokens` may include punctuation.
        may_add_marks = decoding.suppress_tokens == DEFAULT_DECODING.suppress_tokens
        previous_texts: dict[float, str] = defaultdict(str)  # by the start of the turn
        for batch_index, batch in enumerate(batches):
            hypotheses = self._decode_batch(batch, previous_texts, is_first=batch_index == 0)
            for chunk, hypothesis in zip(batch, hypotheses, strict=True):
                if chunk.start in first_chunk_starts:
                    hypothesis = edit_first_word(hypothesis, capitalize_text)
                if chunk.start in last_chunk_starts and may_add_marks:
                    hypothesis = edit_last_word(hypothesis, add_final_mark)
                turn = chunk.turn
                previous_texts[turn.start] = _extend_text(previous_texts[turn.start], hypothesis)
                speech_spans = chunk.audio.speech_spans
                yield DecodedChunk(turn, chunk.route, chunk.start, speech_spans, hypothesis)

    def _decode_batch(
        self, chunks: Sequence[TurnChunk], previous_texts: Mapping[float, str], *, is_first: bool
    ) -> Iterator[Hypothesis]:
        """Queue `chunks`, and return their hypotheses in order.

        If the batch `is_first`, its first chunk gets the initial prompt even if that isn't carried.
        """
        decoding = self.options.decoding
        subsequent_decoding = decoding
        if not decoding.carry_initial_prompt:
            subsequent_decoding = decoding.model_copy(update={"initial_prompt": None})
        queue_keys = []
        queues: dict[tuple[str, DecodingOptions], list[AudioChunk]] = defaultdict(list)
        for index, chunk in enumerate(chunks):
            key = (chunk.route, decoding if is_first and index == 0 else subsequent_decoding)
            queue_keys.append(key)
            queues[key].append(chunk.audio._replace(previous_text=previous_texts[chunk.turn.start]))
        results = {}
        for key, audio_chunks in queues.items():
            route_name, queue_decoding = key
            recognizer = self.get_recognizer(route_name)
            results[key] = recognizer.transcribe_chunks(audio_chunks, queue_decoding)
        return (next(results[key]) for key in queue_keys)


def _extend_text(previous_text: str, hypothesis: Hypothesis) -> str:
    """Return the text that prompts the chunk after `hypothesis`."""
    if hypothesis.is_sampled:  # it may be a repetition loop, which a prompt would spread
        return ""
    return f"{previous_text[-MAX_PREVIOUS_TEXT_CHARACTERS:]} {hypothesis.text}".strip()
