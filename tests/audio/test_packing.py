"""Packing chunks, and dividing packs and their words again."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from agerouter.audio.packing import pack_chunks, unpack_chunk, unpack_words
from agerouter.audio.samples import get_duration
from agerouter.types.hypothesis import AudioChunk, TokenizedWord
from agerouter.types.span import Span

SAMPLE_COUNTS = st.lists(st.integers(4000, 50000), min_size=1, max_size=6)


def make_chunks(sample_counts):
    chunks = []
    for index, sample_count in enumerate(sample_counts):
        samples = np.full(sample_count, index + 1, np.float32)
        span = Span(0.0, get_duration(samples))
        chunks.append(AudioChunk(samples, "en", [span._replace(start=0.01)], sound_spans=[span]))
    return chunks


@given(SAMPLE_COUNTS)
def test_unpack_chunk_inverts_pack_chunks(sample_counts):
    chunks = make_chunks(sample_counts)
    for (_, actual), expected in zip(unpack_chunk(pack_chunks(chunks)), chunks, strict=True):
        np.testing.assert_array_equal(actual.samples, expected.samples)
        np.testing.assert_allclose(actual.speech_spans, expected.speech_spans, atol=1e-9)
        np.testing.assert_allclose(actual.sound_spans, expected.sound_spans, atol=1e-9)


@given(SAMPLE_COUNTS)
def test_unpack_words_keeps_words_on_either_edge_in_their_chunk(sample_counts):
    pack = pack_chunks(make_chunks(sample_counts))
    words = []
    for start, chunk in unpack_chunk(pack):
        end = start + get_duration(chunk.samples)
        words += [TokenizedWord("first", start, start), TokenizedWord("last", end, end)]
    chunk_words = unpack_words(words, pack.packed_spans)
    texts = [[word.word for word in words] for words in chunk_words]
    assert texts == [["first", "last"]] * len(sample_counts)
    assert [first.start for first, _ in chunk_words] == [0] * len(sample_counts)
