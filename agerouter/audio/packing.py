"""Pack several chunks of one speaker into one, and divide a pack and its words again."""

import bisect
from collections.abc import Sequence

import numpy as np

from agerouter.audio.segmentation import clip_spans
from agerouter.types.hypothesis import AudioChunk, TokenizedWord
from agerouter.types.span import SAMPLE_RATE, Span

# Between two clips, so that a word at the edge of one is not on the edge of the other.
SEPARATOR_SAMPLES = 160


def pack_chunks(chunks: Sequence[AudioChunk]) -> AudioChunk:
    """Concatenate `chunks`, which have one language. A single chunk is returned unchanged."""
    if len(chunks) == 1:
        return chunks[0]
    separator = np.zeros(SEPARATOR_SAMPLES, np.float32)
    arrays = []
    packed_spans = []
    speech_spans: list[Span] = []
    sound_spans: list[Span] = []
    start_index = 0
    for chunk in chunks:
        end_index = start_index + len(chunk.samples)
        span = Span(start_index / SAMPLE_RATE, end_index / SAMPLE_RATE)
        arrays += [chunk.samples, separator]
        packed_spans.append(span)
        speech_spans += _shift_spans(chunk.speech_spans, span.start)
        sound_spans += _shift_spans(chunk.sound_spans, span.start)
        start_index = end_index + SEPARATOR_SAMPLES
    return chunks[0]._replace(
        samples=np.concatenate(arrays),
        speech_spans=speech_spans,
        sound_spans=sound_spans,
        packed_spans=packed_spans,
    )


def unpack_chunk(pack: AudioChunk) -> list[tuple[float, AudioChunk]]:
    """Return the chunks in `pack`, each after its start time in it."""
    if not pack.packed_spans:
        return [(0.0, pack)]
    chunks = []
    for span in pack.packed_spans:
        chunk = pack._replace(
            samples=span.slice_samples(pack.samples),
            speech_spans=_shift_spans(clip_spans(pack.speech_spans, span), -span.start),
            sound_spans=_shift_spans(clip_spans(pack.sound_spans, span), -span.start),
            packed_spans=(),
        )
        chunks.append((span.start, chunk))
    return chunks


def unpack_words(
    words: Sequence[TokenizedWord], packed_spans: Sequence[Span]
) -> list[list[TokenizedWord]]:
    """Divide the `words` of a pack between its chunks, timed from the start of each."""
    if not packed_spans:
        return [list(words)]
    boundaries = [span.end + SEPARATOR_SAMPLES / SAMPLE_RATE / 2 for span in packed_spans]
    chunk_words: list[list[TokenizedWord]] = [[] for _ in packed_spans]
    for word in words:
        index = bisect.bisect(boundaries, word.start)
        chunk_words[index].append(word.shift(-packed_spans[index].start))
    return chunk_words


def _shift_spans(spans: Sequence[Span], offset: float) -> list[Span]:
    return [Span(start + offset, end + offset) for start, end in spans]
