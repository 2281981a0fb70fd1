"""Stages 6 and 7: divide routed turns into chunks, as each recognizer needs, and decode them."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agerouter.pipeline.contexts import ContextScope
from agerouter.pipeline.packs import GetRecognizer, PackDecoder, SharedChunk
from agerouter.pipeline.policy import RoutingPolicy
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.routing import RoutedTurn
from agerouter.pipeline.shared_chunks import SharedChunkBuilder
from agerouter.pipeline.transcript import DecodedChunk
from agerouter.pipeline.turn_chunks import TurnChunk, TurnChunkDecoder
from agerouter.runtime.scheduler import Job
from agerouter.types.hypothesis import Words
from agerouter.types.options import TranscribeOptions
from agerouter.types.span import Span


class ChunkedTurns(NamedTuple):
    """Consecutive turns with their shared chunks, or else one turn with its separate chunks."""

    turns: Sequence[RoutedTurn]
    shared_chunks: Sequence[SharedChunk] = ()
    turn_chunks: Sequence[TurnChunk] = ()


def list_shared_chunks(runs: Sequence[ChunkedTurns]) -> list[SharedChunk]:
    """Return the shared chunks of all `runs`, in order."""
    return [chunk for run in runs for chunk in run.shared_chunks]


@dataclass(frozen=True)
class RecordingDecoder:
    """Decodes the turns of one recording."""

    recording: AnalyzedRecording
    policy: RoutingPolicy
    options: TranscribeOptions
    get_recognizer: GetRecognizer
    contexts: ContextScope | None

    @property
    def shared_builder(self) -> SharedChunkBuilder:
        """The builder of the chunks for recognizers that always time their words."""
        separates_speakers = self.options.turns is not None
        return SharedChunkBuilder(
            self.recording, self.policy, self.get_recognizer, separates_speakers
        )

    @property
    def pack_decoder(self) -> PackDecoder:
        """The decoder for those chunks."""
        options = self.options
        return PackDecoder(
            self.policy, options.decoding, self.get_recognizer, options.context, self.contexts
        )

    @property
    def turn_decoder(self) -> TurnChunkDecoder:
        """The decoder for all other recognizers."""
        return TurnChunkDecoder(self.recording, self.policy, self.options, self.get_recognizer)

    def build_chunks(self, turns: Sequence[RoutedTurn]) -> list[ChunkedTurns]:
        """Divide `turns` into chunks, in order."""
        runs = []
        for run in self.shared_builder.group_turns(turns):
            if self.shared_builder.supports_turn(run[0]):
                runs.append(ChunkedTurns(run, shared_chunks=self.shared_builder.build_chunks(run)))
            else:
                runs.append(ChunkedTurns(run, turn_chunks=self.turn_decoder.build_chunks(run[0])))
        return runs

    def transcribe_draft(self, turns: Sequence[RoutedTurn], spans: Sequence[Span]) -> Words:
        """Return the words of those chunks of `turns` that hold one of `spans`, each alone."""
        chunks = self.shared_builder.build_draft_chunks(turns, spans)
        words: Words = []
        for chunk_words in self.pack_decoder.decode_alone(chunks, is_draft=True):
            previous_end = words[-1].end if words else 0.0
            words += [word for word in chunk_words if (word.start + word.end) / 2 > previous_end]
        return words

    def decode_chunks(
        self, runs: Sequence[ChunkedTurns], job: Job, chunk_words: Iterator[Words] | None = None
    ) -> list[DecodedChunk]:
        """Decode every chunk of `runs`.

        Args:
            runs: The result of `build_chunks`.
            job: Its callbacks receive the text and the progress.
            chunk_words: The words of each shared chunk, if those are decoded with other recordings.
        """
        chunk_count = sum(len(run.shared_chunks) + len(run.turn_chunks) for run in runs)
        decoded_counts = itertools.count(1)

        def report_chunk(text: str) -> None:
            if job.on_text and text:
                job.on_text(text)
            if job.on_progress:
                job.on_progress(next(decoded_counts) / chunk_count)

        # Each decoder queues the chunks of all runs, so that they share the scheduler's batches.
        if chunk_words is None:
            chunk_words = self.pack_decoder.decode_chunks(list_shared_chunks(runs))
        chunks_by_turn = [run.turn_chunks for run in runs if run.turn_chunks]
        turn_results = self.turn_decoder.decode_chunks(chunks_by_turn)
        decoded_chunks: list[DecodedChunk] = []
        for run in runs:
            if run.shared_chunks:
                decoded_chunks += self.shared_builder.join_chunks(
                    run.turns, run.shared_chunks, chunk_words, report_chunk
                )
            for decoded_chunk in itertools.islice(turn_results, len(run.turn_chunks)):
                report_chunk(decoded_chunk.hypothesis.text)
                decoded_chunks.append(decoded_chunk)
        return decoded_chunks
