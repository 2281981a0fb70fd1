"""A recording that is routed and divided into chunks, and the result of decoding it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from agerouter.pipeline.decoder import ChunkedTurns, RecordingDecoder
from agerouter.pipeline.transcript import DecodedChunk, assemble_transcript
from agerouter.runtime.scheduler import Job
from agerouter.types.hypothesis import TokenizedWord
from agerouter.types.transcript import Transcript


@dataclass(frozen=True)
class PipelineResult:
    """The decoded `chunks` of a recording, in order, with the user's `language` and `duration`."""

    chunks: list[DecodedChunk]
    language: str | None
    duration: float

    @cached_property
    def transcript(self) -> Transcript:
        """The transcript that `transcribe` would return."""
        return assemble_transcript(self.chunks, self.language, self.duration)


@dataclass(frozen=True)
class DecodingPlan:
    """The `runs` of a routed recording, with the `decoder` and the `job` that will decode them."""

    decoder: RecordingDecoder
    runs: Sequence[ChunkedTurns]
    job: Job

    @property
    def has_one_speaker(self) -> bool:
        """Whether all the recording's turns are of the same speaker."""
        return len({routed.turn.speaker for run in self.runs for routed in run.turns}) == 1

    def decode(self, chunk_words: Iterator[list[TokenizedWord]] | None = None) -> PipelineResult:
        """Run stage 7, with the `chunk_words` of `RecordingDecoder.decode_chunks`."""
        chunks = self.decoder.decode_chunks(self.runs, self.job, chunk_words)
        chunks.sort(key=lambda chunk: chunk.start)
        duration = self.decoder.recording.span.end
        return PipelineResult(chunks, self.decoder.options.language, duration)
