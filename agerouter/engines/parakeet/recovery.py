"""Find the audio for which a first decoding gave no words, and merge in those of a second."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from agerouter.audio.samples import get_duration
from agerouter.audio.segmentation import clip_spans, group_into_chunks, measure_overlap, pad_spans
from agerouter.engines.sentences import (
    FINAL_MARKS,
    decapitalize_text,
    fold_word,
    is_sentence_end,
    split_sentences,
)
from agerouter.types.hypothesis import AudioChunk, TokenizedWord
from agerouter.types.span import Span, sum_durations

WORD_MARGIN_SECONDS = 0.25  # on each side of a word's times that it may still occupy
MIN_MISSED_SECONDS = 0.8  # of speech or sound between two words
MAX_RETRY_SECONDS = 10.0
MAX_RETRY_FRACTION = 0.75  # of the speech of a chunk that got no words at all
RETRY_MARGIN_SECONDS = 0.15  # of audio on each side of what is decoded again
# Noise gives one or two improbable words, like "Yeah." Outside detected speech, a sentence's word
# probabilities must therefore add up to the first value, or each reach the second.
MIN_UNDETECTED_EVIDENCE = 1.9
MIN_UNDETECTED_PROBABILITY = 0.92
MIN_RETRY_PROBABILITY = 0.6  # the mean for words that are added to a chunk's others


def find_missed_spans(chunk: AudioChunk, words: Sequence[TokenizedWord]) -> Iterator[Span]:
    """Yield the spans of `chunk` that have speech or other sound but none of `words`."""
    duration = get_duration(chunk.samples)
    gap_starts = [0.0, *(word.end for word in words)]
    gap_ends = [*(word.start for word in words), duration]
    for gap in map(Span, gap_starts, gap_ends):
        interior = (
            Span(gap.start + WORD_MARGIN_SECONDS, gap.end - WORD_MARGIN_SECONDS) if words else gap
        )
        speech = clip_spans(chunk.speech_spans, interior)
        sounds = clip_spans(chunk.sound_spans, interior)
        has_complete_segment = any(span in chunk.speech_spans for span in speech)
        if has_complete_segment or sum_durations(speech) >= MIN_MISSED_SECONDS:
            missed = speech
        elif words and sum_durations(sounds) >= 2 * MIN_MISSED_SECONDS:
            missed = sounds
        else:
            continue
        # A long gap, or a chunk without any words, is decoded again in shorter parts.
        extent = Span(missed[0].start, missed[-1].end)
        max_seconds = MAX_RETRY_SECONDS
        if not words:
            max_seconds = min(MAX_RETRY_SECONDS, MAX_RETRY_FRACTION * extent.duration)
        parts = group_into_chunks(missed, extent, max_seconds, duration)
        part_spans = [Span(part[0].start, part[-1].end) for _, part in parts]
        for span in pad_spans(part_spans, RETRY_MARGIN_SECONDS, gap):
            if span.duration < duration:  # the same audio would give the same result
                yield span


def find_context_errors(chunk_words: Sequence[Sequence[TokenizedWord]]) -> Iterator[int]:
    """Yield the index of each of a pack's chunks that has to be decoded again without context.

    With context, the model sometimes skips an utterance, or ends it with the start of the next.
    """
    for index, (words, next_words) in enumerate(itertools.pairwise([*chunk_words, []])):
        if not words or (next_words and fold_word(next_words[0]).startswith(fold_word(words[-1]))):
            yield index


def remove_noise_words(chunk: AudioChunk, words: Sequence[TokenizedWord]) -> list[TokenizedWord]:
    """Remove the short or improbable sentences that lie outside the speech of `chunk`."""
    if not chunk.sound_spans:
        return list(words)
    selected_words: list[TokenizedWord] = []
    for sentence in split_sentences(words):
        span = Span(sentence[0].start - WORD_MARGIN_SECONDS, sentence[-1].end + WORD_MARGIN_SECONDS)
        probabilities = [word.probability for word in sentence]
        if (
            measure_overlap(chunk.speech_spans, span) > 0
            or sum(probabilities) >= MIN_UNDETECTED_EVIDENCE
            or min(probabilities) >= MIN_UNDETECTED_PROBABILITY
        ):
            selected_words += sentence
    return selected_words


def insert_words(
    words: Sequence[TokenizedWord], recovered: Sequence[TokenizedWord]
) -> list[TokenizedWord]:
    """Insert `recovered`, which was decoded as a separate sentence, into `words` by time."""
    if not recovered or not words:
        return [*words, *recovered]
    total_probability = math.fsum(word.probability for word in recovered)
    if total_probability < MIN_RETRY_PROBABILITY * len(recovered):
        return list(words)
    before = list(itertools.takewhile(lambda word: word.start < recovered[0].start, words))
    after = words[len(before) :]
    inserted = list(recovered)
    if before and after and not is_sentence_end(before[-1].word):
        inserted[0] = replace(inserted[0], word=decapitalize_text(inserted[0].word))
    if after and after[0].word.islower():
        inserted[-1] = replace(inserted[-1], word=inserted[-1].word.rstrip(FINAL_MARKS))
    return [*before, *inserted, *after]
