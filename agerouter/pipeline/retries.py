"""Which chunks get a second attempt, and how one that has no context is varied for it."""

from dataclasses import replace
from statistics import fmean

from agerouter.audio.samples import change_speed
from agerouter.engines.sentences import omits_repeat
from agerouter.types.hypothesis import AudioChunk, Words
from agerouter.types.span import Span

# These were chosen on dev. A confidence is a mean word probability.
MAX_PACKED_CONFIDENCE = 0.9  # above it, packing adds more errors than it removes
MAX_SLOWED_CONFIDENCE = 0.85
MAX_SLOWED_SECONDS = 15.0
SLOWED_SPEED = 0.9
SLOWED_LANGUAGES = ("en",)  # no other was measured


def compute_confidence(words: Words) -> float:
    """Return the mean probability of `words`, or 0 if there are none."""
    return fmean(word.probability for word in words) if words else 0.0


def needs_packing(words: Words) -> bool:
    """Return whether the chunk that gave `words` is decoded again with its speaker's context."""
    return compute_confidence(words) < MAX_PACKED_CONFIDENCE


def needs_slowing(words: Words, duration: float, language: str) -> bool:
    """Return whether a chunk of `duration` seconds that has no context is decoded again, slowed."""
    is_uncertain = compute_confidence(words) < MAX_SLOWED_CONFIDENCE
    is_supported = duration <= MAX_SLOWED_SECONDS and language in SLOWED_LANGUAGES
    return bool(words) and is_uncertain and is_supported


def select_attempt(first_words: Words, retried_words: Words) -> Words:
    """Return the more confident attempt, or the first if the other omits a repeated word."""
    if omits_repeat(first_words, retried_words):
        return first_words
    return max(first_words, retried_words, key=compute_confidence)


def slow_chunk(chunk: AudioChunk) -> AudioChunk:
    """Return `chunk` at SLOWED_SPEED, which also lowers its pitch and formants."""

    def scale_span(span: Span) -> Span:
        return Span(span.start / SLOWED_SPEED, span.end / SLOWED_SPEED)

    return chunk._replace(
        samples=change_speed(chunk.samples, SLOWED_SPEED),
        speech_spans=list(map(scale_span, chunk.speech_spans)),
        sound_spans=list(map(scale_span, chunk.sound_spans)),
    )


def restore_word_times(words: Words) -> Words:
    """Return the `words` of a result of `slow_chunk`, timed in the original chunk."""
    return [
        replace(word, start=word.start * SLOWED_SPEED, end=word.end * SLOWED_SPEED)
        for word in words
    ]
