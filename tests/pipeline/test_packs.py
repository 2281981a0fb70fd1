"""Which chunks are decoded a second time, and which result is kept."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from word_factories import make_words

from agerouter import Speaker
from agerouter.audio.chunks import ChunkLayout
from agerouter.audio.packing import unpack_chunk
from agerouter.audio.samples import get_duration
from agerouter.engines.parakeet.spec import SPEC
from agerouter.engines.sentences import build_hypothesis
from agerouter.pipeline.contexts import ContextCache, ContextScope
from agerouter.pipeline.packs import PackDecoder, SharedChunk
from agerouter.pipeline.recording import AnalyzedRecording
from agerouter.pipeline.retries import select_attempt
from agerouter.types.decoding import DEFAULT_DECODING
from agerouter.types.hypothesis import TokenizedWord
from agerouter.types.span import SAMPLE_RATE, Span


@dataclass
class ScriptedRecognizer:
    """Gives each chunk one word, which names how it was decoded and spans its second half.

    The word's probability is the chunk's first sample, or `retry_probability` in a second attempt.
    """

    retry_probability: float
    attempts: list[str] = field(default_factory=list)
    chunking_config = SPEC.capabilities.chunking

    def transcribe_chunks(self, chunks, _options):
        return map(self._transcribe_pack, chunks)

    def _transcribe_pack(self, pack):
        kind = "alone"
        if pack.packed_spans:
            kind = "packed"
        elif len(pack.samples) % SAMPLE_RATE:
            kind = "slowed"
        probability = float(pack.samples[0]) if kind == "alone" else self.retry_probability
        words = []
        for start, chunk in unpack_chunk(pack):
            duration = get_duration(chunk.samples)
            words.append(TokenizedWord(kind, duration / 2, duration, probability).shift(start))
            self.attempts.append(kind)
        return build_hypothesis(words)


def make_chunk(probability, speaker="Ann", seconds=2):
    recording = AnalyzedRecording(np.full(seconds * SAMPLE_RATE, probability, np.float32))
    return SharedChunk(recording, ChunkLayout((Span(0, seconds),)), "child", "en", speaker)


def create_decoder(recognizer, uses_context=True, contexts=None):
    return PackDecoder(None, DEFAULT_DECODING, lambda _: recognizer, uses_context, contexts)


def list_kinds(chunk_words):
    return [word.word for [word] in chunk_words]


def test_decode_chunks_packs_only_uncertain_chunks_of_one_speaker():
    chunks = [make_chunk(0.5), make_chunk(0.95), make_chunk(0.5, "Bob"), make_chunk(0.88)]
    chunk_words = list(create_decoder(ScriptedRecognizer(0.99)).decode_chunks(chunks))
    assert list_kinds(chunk_words) == ["packed", "alone", "slowed", "packed"]
    for [word] in chunk_words:
        assert (word.start, word.end) == pytest.approx((1, 2), abs=0.002)


def test_decode_chunks_keeps_more_confident_attempt_of_each_chunk():
    chunks = [make_chunk(0.8), make_chunk(0.5)]
    chunk_words = create_decoder(ScriptedRecognizer(0.7)).decode_chunks(chunks)
    assert list_kinds(chunk_words) == ["alone", "packed"]


def test_decode_chunks_without_context_packs_nothing():
    decoder = create_decoder(ScriptedRecognizer(0.99), uses_context=False)
    assert list_kinds(decoder.decode_chunks([make_chunk(0.5)] * 2)) == ["slowed"] * 2


@pytest.mark.parametrize(
    ("probability", "seconds", "count"), [(0.95, 2, 3), (0.88, 2, 1), (0.5, 20, 1), (0.5, 40, 2)]
)
def test_decode_chunks_decodes_confident_or_long_chunks_once(probability, seconds, count):
    recognizer = ScriptedRecognizer(0.99)
    chunks = [make_chunk(probability, seconds=seconds) for _ in range(count)]
    list(create_decoder(recognizer).decode_chunks(chunks))
    assert recognizer.attempts == ["alone"] * count


def test_decode_chunks_slows_only_english():
    chunks = [make_chunk(0.5)._replace(language="de")]
    assert list_kinds(create_decoder(ScriptedRecognizer(0.99)).decode_chunks(chunks)) == ["alone"]


def test_decode_chunks_decodes_only_chunk_after_stored_context_once():
    recognizer = ScriptedRecognizer(0.99)
    decoder = create_decoder(recognizer, contexts=ContextScope(ContextCache(), Speaker()))
    list(decoder.decode_chunks([make_chunk(0.5)]))
    assert len(recognizer.attempts) == 1


def test_decode_chunks_reuses_attempt_of_decode_alone():
    recognizer = ScriptedRecognizer(0.99)
    decoder = create_decoder(recognizer)
    chunks = [make_chunk(0.95)]
    assert list(decoder.decode_alone(chunks)) == list(decoder.decode_chunks(chunks))
    assert recognizer.attempts == ["alone"]


def test_select_attempt_keeps_repeat_that_more_confident_attempt_omits():
    first_words = make_words("I I like it.")
    retried_words = [replace(word, probability=1.0) for word in first_words[1:]]
    assert select_attempt(first_words, retried_words) == first_words
