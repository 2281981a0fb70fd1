"""Augmentations that cut audio at word boundaries, and edit its transcript to match."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agerouter.audio.augment import generate_noise
from agerouter.audio.samples import compute_rms
from agerouter.training.reference_formatting import SENTENCE_END_PATTERN, TimedWord
from agerouter.types.span import SAMPLE_RATE, Samples, Span

FADE_SAMPLES = 80  # 5 ms, so that a cut does not click
CUT_STEP_SAMPLES = 160  # 10 ms between the candidate positions of a cut
MAX_CUT_STEPS = 6  # by which a cut may move in either direction
MIN_WORD_SECONDS = 0.2  # outside these limits, a word's times are too unreliable to splice it
MAX_WORD_SECONDS = 0.9
LONG_PAUSE_SECONDS = (0.3, 1.0)  # chunking shortens any longer one


class WordBoundary(NamedTuple):
    word_index: int  # of the word after it
    time: float  # seconds


def splice_word(
    samples: Samples, words: Sequence[TimedWord], rng: np.random.Generator, *, repeat: bool
) -> tuple[Samples, list[TimedWord], int] | None:
    """Repeat or delete one random mid-sentence word, in both the audio and the text.

    Args:
        samples: The audio of a clip.
        words: Its transcript.
        rng: Chooses the word, and the pause at the cut.
        repeat: Whether to repeat the word instead of deleting it.

    Returns:
        The new audio, the new words and the index of the edited word; or None if no mid-sentence
        word and its neighbours have reliable times.
    """
    selection = _select_inner_word(words, rng)
    if selection is None:
        return None
    index, word_span = selection
    start = _find_quietest_sample(samples, word_span.start)
    end = _find_quietest_sample(samples, word_span.end)
    pause = _generate_pause(samples, rng.uniform(0.05, 0.5 if repeat else 0.15), rng)
    if repeat:
        parts = [samples[:end], pause, samples[start:]]
        edited_words = [*words[: index + 1], *words[index:]]
    else:
        parts = [samples[:start], pause, samples[end:]]
        edited_words = [*words[:index], *words[index + 1 :]]
    return np.concatenate([_apply_fades(part) for part in parts]), edited_words, index


def insert_pause(samples: Samples, words: Sequence[TimedWord], rng: np.random.Generator) -> Samples:
    """Return `samples` with a pause before a random mid-sentence word that has reliable times."""
    selection = _select_inner_word(words, rng)
    if selection is None:
        return samples
    _, word_span = selection
    start = _find_quietest_sample(samples, word_span.start)
    pause = _generate_pause(samples, rng.uniform(*LONG_PAUSE_SECONDS), rng)
    return np.concatenate(
        [_apply_fades(part) for part in (samples[:start], pause, samples[start:])]
    )


def crop_words(
    samples: Samples,
    words: Sequence[TimedWord],
    speech_span: Span,
    max_seconds: float,
    rng: np.random.Generator,
) -> tuple[Samples, list[TimedWord]] | None:
    """Crop a clip to a random run of words, even in mid-sentence, as chunking does.

    Args:
        samples: The audio of a clip.
        words: Its transcript. Cuts fall only between words that have times.
        speech_span: From the start of the first word to the end of the last.
        max_seconds: The crop lasts at most this long, and more than half as long.
        rng: Chooses the crop.

    Returns:
        The cropped audio and its words, or None if no run of words has such a duration.
    """
    boundaries = [WordBoundary(0, speech_span.start)]
    for index, (previous_word, word) in enumerate(itertools.pairwise(words), 1):
        if previous_word.span and word.span:
            boundaries.append(WordBoundary(index, (previous_word.span.end + word.span.start) / 2))
    boundaries.append(WordBoundary(len(words), speech_span.end))
    candidates = [
        (start, end)
        for start, end in itertools.combinations(boundaries, 2)
        if max_seconds / 2 < end.time - start.time <= max_seconds
    ]
    if not candidates:
        return None
    start, end = candidates[rng.integers(len(candidates))]
    start_sample = _find_quietest_sample(samples, start.time)
    end_sample = _find_quietest_sample(samples, end.time)
    cropped_words = list(words[start.word_index : end.word_index])
    return _apply_fades(samples[start_sample:end_sample]), cropped_words


def _select_inner_word(
    words: Sequence[TimedWord], rng: np.random.Generator
) -> tuple[int, Span] | None:
    """Return the index and span of a random word that can be spliced, if there is one."""
    candidates = [
        (index, word.span)
        for index, word in enumerate(words[1:-1], 1)
        if word.span and _can_splice(words, index)
    ]
    return candidates[rng.integers(len(candidates))] if candidates else None


def _generate_pause(samples: Samples, seconds: float, rng: np.random.Generator) -> Samples:
    return generate_noise(int(seconds * SAMPLE_RATE), rng) * compute_rms(samples) / 100


def _can_splice(words: Sequence[TimedWord], index: int) -> bool:
    previous_word, word, next_word = words[index - 1 : index + 2]
    if not (previous_word.span and word.span and next_word.span):
        return False
    return (
        word.text.isalpha()
        and MIN_WORD_SECONDS <= word.span.duration <= MAX_WORD_SECONDS
        and not SENTENCE_END_PATTERN.search(previous_word.text)
    )


def _find_quietest_sample(samples: Samples, time: float) -> int:
    """Return the sample index with the lowest local RMS within 60 ms of `time` seconds."""

    def compute_local_rms(index: int) -> float:
        return compute_rms(samples[max(0, index - CUT_STEP_SAMPLES) : index + CUT_STEP_SAMPLES])

    offsets = np.arange(-MAX_CUT_STEPS, MAX_CUT_STEPS + 1) * CUT_STEP_SAMPLES
    indices = np.clip(int(time * SAMPLE_RATE) + offsets, 0, len(samples))
    return min(indices.tolist(), key=compute_local_rms)


def _apply_fades(samples: Samples) -> Samples:
    indices = np.arange(len(samples), dtype=np.float32)
    edge_distances = np.minimum(indices, indices[::-1])
    return samples * np.minimum(1, edge_distances / FADE_SAMPLES)
