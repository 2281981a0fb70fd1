"""A recogniser that stores whole hypotheses, so that no chunk is decoded twice."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from agerouter.audio.samples import compute_audio_digest
from agerouter.storage import JsonRecord, RecordStore, compute_digest
from agerouter.types.chunking import ChunkingConfig
from agerouter.types.decoding import DEFAULT_DECODING, DecodingOptions
from agerouter.types.hypothesis import (
    AudioChunk,
    Hypothesis,
    HypothesisSegment,
    Recognizer,
    TokenizedWord,
    Word,
)

# Part of each key: raise it if a record's fields change. A hypotheses.jsonl from an earlier release
# then still opens, and its records, which lack segments, are never returned.
RECORD_VERSION = 2


@dataclass(frozen=True)
class CachingRecognizer:
    """Stores each hypothesis of `recognizer` under the chunk, model and options that gave it.

    A stored hypothesis equals the original: segments, word times, tokens, scores and language.
    """

    recognizer: Recognizer
    store: RecordStore
    chunking_override: ChunkingConfig | None = None

    @property
    def chunking_config(self) -> ChunkingConfig:
        return self.chunking_override or self.recognizer.chunking_config

    def get_cache_key(self, chunk: AudioChunk) -> object:
        """Return the wrapped recogniser's key for `chunk`."""
        return self.recognizer.get_cache_key(chunk)

    def transcribe_chunks(
        self, chunks: Sequence[AudioChunk], decoding: DecodingOptions = DEFAULT_DECODING
    ) -> Iterator[Hypothesis]:
        """Queue the `chunks` that are not stored, and return the hypotheses of all in order."""
        keys = [self._compute_record_key(chunk, decoding) for chunk in chunks]
        hypotheses = {}
        missing_chunks = {}
        for key, chunk in zip(keys, chunks, strict=True):
            record = self.store.get_record(key)
            if record is None:
                missing_chunks[key] = chunk
            else:
                hypotheses[key] = deserialize_hypothesis(record)
        # This is outside the generator, so that the chunks are queued before any is waited for.
        new_hypotheses = self.recognizer.transcribe_chunks(list(missing_chunks.values()), decoding)

        def collect_hypotheses() -> Iterator[Hypothesis]:
            for key, hypothesis in zip(missing_chunks, new_hypotheses, strict=True):
                self.store.put_record(key, serialize_hypothesis(hypothesis))
                hypotheses[key] = hypothesis
            for key in keys:
                yield hypotheses[key]

        return collect_hypotheses()

    def _compute_record_key(self, chunk: AudioChunk, decoding: DecodingOptions) -> str:
        chunk_fields = chunk._asdict() | {"samples": compute_audio_digest(chunk.samples)}
        if chunk_fields.pop("context"):
            raise ValueError("chunk.context cannot be cached; pack the speaker's chunks instead")
        del chunk_fields["draft_searches"]
        for name in ("packed_spans", "is_draft"):
            if not chunk_fields[name]:
                del chunk_fields[name]
        options = decoding.model_dump(exclude_defaults=True)
        return compute_digest(RECORD_VERSION, chunk_fields, options, self.get_cache_key(chunk))


def serialize_hypothesis(hypothesis: Hypothesis) -> JsonRecord:
    """Return every field of `hypothesis`, in a form that JSON can store."""
    return {
        "text": hypothesis.text,
        "language": hypothesis.language,
        "short": hypothesis.used_fast_path,
        "sampled": hypothesis.is_sampled,
        "segments": [asdict(segment) for segment in hypothesis.segments],
    }


def deserialize_hypothesis(record: JsonRecord) -> Hypothesis:
    """Return the hypothesis from which `serialize_hypothesis` made `record`."""
    return Hypothesis(
        text=record["text"],
        segments=[_deserialize_segment(fields) for fields in record["segments"]],
        language=record["language"],
        used_fast_path=record["short"],
        is_sampled=record["sampled"],
    )


def _deserialize_segment(fields: JsonRecord) -> HypothesisSegment:
    segment = HypothesisSegment(**fields)
    words = tuple(map(_deserialize_word, fields["words"]))
    return replace(segment, words=words, tokens=tuple(segment.tokens))


def _deserialize_word(fields: JsonRecord) -> Word:
    if "tokens" in fields:
        return replace(TokenizedWord(**fields), tokens=tuple(fields["tokens"]))
    return Word(**fields)
